"""Reads what `environments.NAME.file` names: conda's environment.yml, or a project's own file."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from rattler import MatchSpec
from rattler.exceptions import InvalidMatchSpecError

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.envs.readers import double_pins, platform_selectors, project_file
from hpcdeploy.envs.readers.cuda_signs import Cuda, cuda_signs
from hpcdeploy.envs.readers.requirements import (
    CondaPackage,
    Pip,
    PipRequirement,
    conda_versions,
    unsafe,
)
from hpcdeploy.spec import values
from hpcdeploy.spec.cluster import Cluster, Group, groups_of
from hpcdeploy.spec.document import Document, KeyPath
from hpcdeploy.spec.models.software import Environment
from hpcdeploy.spec.text import Place
from hpcdeploy.spec.typed_secrets import FOR_VARIABLES, MESSAGE, is_secret

PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_KEYS = ("name", "prefix", "channels", "dependencies", "variables")
_SELECTOR_REMEDY = "Use linux, unix, osx, win, x86_64 or aarch64, joined by `and`, `or` or `not`."
# The channels under which the packages of Anaconda's own repository are served to tools other than
# conda.
_DEFAULTS = ("main", "r")


@dataclass
class EnvironmentFile:
    """What could be read. If `problems` has an error, that is not all that the file asks for."""

    # What the file was read for. Lines for none of them are left out.
    platforms: tuple[str, ...] = ()
    # All that the solver needs, the most preferred first. A folder is given by its full path.
    channels: tuple[str, ...] = ()
    conda: list[CondaPackage] = field(default_factory=list)
    pip: Pip = field(default_factory=Pip)
    variables: dict[str, str] = field(default_factory=dict)
    cuda: Cuda | None = None
    problems: list[Problem] = field(default_factory=list)


def of(cluster: Cluster, name: str) -> EnvironmentFile | None:
    """The file of that environment, if it has one."""
    env = cluster.spec.environments[name]
    path = env.file
    if not path or not cluster.has_file(path):
        return None
    software = cluster.spec.software
    path = os.path.join(cluster.document.path.parent, os.path.expanduser(path))
    if path.lower().endswith((".toml", ".txt", ".in")):
        file = _of_project(Path(path), env, software.channels, _platforms(cluster, name))
        # On CPUs, a project's torch comes from conda, whichever index its source names.
        if _is_for_cpus(cluster, name):
            file.pip.project_indexes = []
        file.cuda = next(cuda_signs(file.conda, file.pip), None)
        return file
    chosen = "channels" in software.model_fields_set
    return read(Path(path), software.channels, chosen, _platforms(cluster, name))


def _groups(cluster: Cluster, name: str) -> list[Group]:
    try:
        return groups_of(cluster.environment_hosts(name))
    except ValueError:
        # Another rule reports the environment's `nodes`.
        return []


def _is_for_cpus(cluster: Cluster, name: str) -> bool:
    if pin := cluster.spec.environments[name].cuda:
        return pin == "none"
    groups = _groups(cluster, name)
    return bool(groups) and not any(group.spec.gpus for group in groups)


def _platforms(cluster: Cluster, name: str) -> tuple[str, ...]:
    arches = {group.arch for group in _groups(cluster, name)}
    of_hosts = [PLATFORMS[arch] for arch in sorted(arches or {cluster.spec.arch})]
    return tuple(dict.fromkeys([*of_hosts, *cluster.spec.environments[name].platforms]))


def _of_project(
    path: Path, env: Environment, channels: tuple[str, ...], platforms: tuple[str, ...]
) -> EnvironmentFile:
    """A pyproject.toml or a requirements.txt. conda provides its Python."""
    file = EnvironmentFile(platforms, channels, pip=Pip(from_project=True))
    python, place = "python", Place(str(path))
    if path.suffix.lower() == ".toml":
        try:
            file.pip, versions, place = project_file.read(path, env.extras, env.groups)
        except BadInput as refused:
            return EnvironmentFile(problems=list(refused.problems))
        python = f"python {conda_versions(versions)}".strip()
    else:
        file.pip.read(path, within=(os.path.realpath(path),))
        if not file.pip.requirements and not file.pip.problems:
            file.problems.append(place.problem("invalid", "It lists no package.", "Add one."))
    _conda_package(file, python, place, platforms)
    file.problems += file.pip.problems
    return file


def read(
    path: Path,
    configured: tuple[str, ...] = ("conda-forge",),
    chosen: bool = False,
    platforms: tuple[str, ...] = ("linux-64",),
) -> EnvironmentFile:
    """As in conda, the `configured` channels follow the file's own.

    Unless `chosen`, they only stand in for none.
    """
    try:
        document = Document(path)
    except BadInput as refused:
        return EnvironmentFile(problems=list(refused.problems))
    data = document.data
    if not isinstance(data, dict) or not data.get("dependencies"):
        message, remedy = (
            "This is not an environment.yml.",
            "List its packages under `dependencies:`. A list for pip is named *.txt.",
        )
        return EnvironmentFile(problems=[document.problem((), "invalid", message, remedy)])
    file = EnvironmentFile(platforms, problems=[*document.problems, *_unknown_keys(document)])
    reader = _Dependencies(file, document)
    reader.read(("dependencies",), data["dependencies"], platforms)
    if file.pip.requirements and not any(package.name == "pip" for package in file.conda):
        place = document.place(("dependencies",))
        file.conda.append(CondaPackage("pip", "pip", None, place, platforms))
    file.problems += reader.double_pins()
    _channels(file, document, configured, chosen)
    _variables(file, document)
    file.cuda = next(cuda_signs(file.conda, file.pip), None)
    file.problems += file.pip.problems
    return file


def _entries(keys: KeyPath, value: Any) -> Iterator[tuple[KeyPath, Any]]:
    return (
        ((*keys, index), entry)
        for index, entry in enumerate(values.as_list(value))
        if entry is not None
    )


def _unknown_keys(document: Document) -> Iterator[Problem]:
    for key in document.data:
        if key == "pip":
            yield document.problem(
                (key,), "invalid", "conda does not read `pip` here.", "Move it into `dependencies`."
            )
        elif key not in _KEYS:
            message = f"The key {key!r} is not read, as in conda."
            yield document.problem((key,), "unknown-key", message, suggest(key, _KEYS), "warning")


class _Dependencies:
    """Adds to `file` the dependencies that their selectors leave."""

    def __init__(self, file: EnvironmentFile, document: Document) -> None:
        self._file = file
        self._document = document
        self._lines = re.split(r"\r\n?|\n", document.text)
        # The pip requirements as typed, each with its platforms.
        self._from_pip: list[tuple[PipRequirement, tuple[str, ...]]] = []

    def read(self, keys: KeyPath, entries: Any, platforms: tuple[str, ...]) -> None:
        for inner, entry in _entries(keys, entries):
            if selected := self._by_comment(inner, platforms):
                self._entry(inner, entry, selected)

    def double_pins(self) -> Iterator[Problem]:
        by_name: dict[str | None, list[CondaPackage]] = {}
        for package in self._file.conda:
            by_name.setdefault(double_pins.pypi_name(package.name), []).append(package)
        for requirement, platforms in self._from_pip:
            for package in by_name.get(requirement.name, []):
                problem = double_pins.problem(package.spec, package.place, requirement)
                if problem and set(platforms) & set(package.platforms):
                    yield problem

    def _by_comment(self, keys: KeyPath, platforms: tuple[str, ...]) -> tuple[str, ...]:
        place = self._document.place(keys)
        line = "".join(self._lines[(place.line or 1) - 1 : place.line])
        if not (selector := platform_selectors.in_comment(line)):
            return platforms
        try:
            return platform_selectors.select(selector, platforms)
        except ValueError:
            message = f"[{selector[:80]}] does not select by platform alone, so the line is kept."
            problem = place.problem("selector", message, _SELECTOR_REMEDY, "warning")
            if problem not in self._file.problems[-1:]:
                self._file.problems.append(problem)
            return platforms

    def _entry(self, keys: KeyPath, entry: Any, platforms: tuple[str, ...]) -> None:
        place = self._document.place(keys)
        if isinstance(entry, str):
            _conda_package(self._file, entry.strip(), place, platforms)
            return
        for key, value in entry.items() if isinstance(entry, dict) and entry else [("", entry)]:
            if key == "pip":
                self._pip_section((*keys, key), value, platforms)
            elif (selector := platform_selectors.in_key(key)) is not None:
                self._sel((*keys, key), selector, value, platforms)
            else:
                message = "This is neither a package nor a `pip:` section."
                remedy = "Write a package as `- numpy=2.1`, and pip's as a list below `- pip:`."
                self._file.problems.append(place.problem("invalid", message, remedy))
                return

    def _sel(self, keys: KeyPath, selector: str, entries: Any, platforms: tuple[str, ...]) -> None:
        try:
            selected = platform_selectors.select(selector, platforms)
        except ValueError:
            message = f"sel({selector[:80]}) names no platform."
            place = self._document.place(keys)
            self._file.problems.append(place.problem("selector", message, _SELECTOR_REMEDY))
            return
        if selected and isinstance(entries, dict):
            self._entry(keys, entries, selected)
        elif selected:
            self.read(keys, entries, selected)

    def _pip_section(self, keys: KeyPath, lines: Any, platforms: tuple[str, ...]) -> None:
        if not lines:
            message = "This `pip:` section is empty, so the packages after it are taken from conda."
            remedy = "Indent pip's packages, or remove it."
            place = self._document.place(keys)
            self._file.problems.append(place.problem("empty-pip", message, remedy, "warning"))
        for inner, line in _entries(keys, lines or []):
            if selected := self._by_comment(inner, platforms):
                self._pip_line(line, self._document.place(inner), selected)

    def _pip_line(self, line: Any, place: Place, platforms: tuple[str, ...]) -> None:
        pip = self._file.pip
        everywhere = platforms == self._file.platforms
        # Apart, so that the same requirement may follow for another platform.
        target = (
            pip
            if everywhere
            else Pip(options=pip.options, problems=pip.problems, absolute=pip.absolute)
        )
        known = len(target.requirements)
        try:
            target.add(values.text(line), place)
        except ValueError:
            remedy = "Give one requirement, in quotes if it has a colon."
            pip.problems.append(place.problem("invalid", "This is not one line of text.", remedy))
        self._from_pip += [(added, platforms) for added in target.requirements[known:]]
        if not everywhere:
            pip.requirements += [_only_on(platforms, added) for added in target.requirements]
            pip.constraints += [_only_on(platforms, added) for added in target.constraints]


def _only_on(platforms: tuple[str, ...], line: PipRequirement) -> PipRequirement:
    marker = platform_selectors.pip_marker(platforms)
    if not line.name:
        return line._replace(text=f"{line.text} ; {marker}")
    wanted = Requirement(line.text)
    wanted.marker = Marker(f"({wanted.marker}) and ({marker})" if wanted.marker else marker)
    return line._replace(text=str(wanted))


def _conda_package(
    file: EnvironmentFile, spec: str, place: Place, platforms: tuple[str, ...]
) -> None:
    if problem := unsafe(spec, place):
        file.problems.append(problem)
        return
    try:
        parsed = MatchSpec(spec)
        # rattler takes further words for a build string, which no package has.
        if re.search(r"[\s<>]", parsed.build or ""):
            raise InvalidMatchSpecError
    except InvalidMatchSpecError:
        remedy = (
            "Write it as `numpy`, `numpy=2.1` or `numpy>=2,<3`, one on each line. "
            "pip's go below `- pip:`."
        )
        file.problems.append(
            place.problem("invalid", f"{spec[:80]!r} is not a conda package.", remedy)
        )
        return
    channel = (
        re.sub("/(linux-[a-z0-9]+|noarch)$", "", spec.partition("::")[0].strip())
        if "::" in spec
        else None
    )
    if channel == "defaults":
        spec, channel = spec.replace(channel, _DEFAULTS[0], 1), _DEFAULTS[0]
        file.problems.append(_defaults_are_named(place))
    elif not channel and parsed.channel:
        channel = parsed.channel.name
    file.conda.append(CondaPackage(spec, parsed.name.normalized, channel, place, platforms))


def _defaults_are_named(place: Place) -> Problem:
    message = (
        "`defaults` is Anaconda's own repository, "
        f"and is read as its channels {' and '.join(_DEFAULTS)}. "
        "Its terms may ask your site for a licence."
    )
    return place.problem("channel", message, "Name those, or conda-forge, in its place.", "warning")


def _channels(
    file: EnvironmentFile, document: Document, configured: tuple[str, ...], chosen: bool
) -> None:
    channels: list[str] = []
    for keys, entry in _entries(("channels",), document.data.get("channels")):
        place, name = document.place(keys), entry.strip() if isinstance(entry, str) else ""
        if problem := unsafe(name.replace("$", "${"), place):
            file.problems.append(problem)
        elif not re.fullmatch(r"[^\s,]+", name):
            file.problems.append(
                place.problem(
                    "invalid", "This is not a channel.", "Give one name or URL on a line."
                )
            )
        elif name == "defaults":
            channels += _DEFAULTS
            file.problems.append(_defaults_are_named(place))
        elif name.startswith(("./", "../", "~")):
            channels.append(os.path.abspath(document.path.parent / os.path.expanduser(name)))
        else:
            channels.append(name)
    own = [name for name in channels if name != "nodefaults"]
    if not own and not chosen:
        message = f"The file names no channel, so its packages come from {', '.join(configured)}."
        file.problems.append(
            document.problem(("channels",), "channel", message, "Add `channels:`.", "warning")
        )
    further = configured if not own or (chosen and own == channels) else ()
    file.channels = tuple(
        dict.fromkeys([*own, *further, *(p.channel for p in file.conda if p.channel)])
    )


def _variables(file: EnvironmentFile, document: Document) -> None:
    given = document.data.get("variables") or {}
    for name, value in given.items() if isinstance(given, dict) else [("", "")]:
        try:
            if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError
            file.variables[name] = values.text(value or "")
            if is_secret(name, file.variables[name]):
                keys = ("variables", name)
                file.problems.append(document.problem(keys, "secret", MESSAGE, FOR_VARIABLES))
        except ValueError:
            message, remedy = "This is not a variable.", "Write `NAME: value` on one indented line."
            file.problems.append(
                document.problem(("variables", name)[: 1 + bool(name)], "invalid", message, remedy)
            )
