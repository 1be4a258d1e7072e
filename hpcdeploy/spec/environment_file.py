"""Reads conda's environment.yml, as `environments.NAME.file` names it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rattler import MatchSpec
from rattler.exceptions import InvalidMatchSpecError

from hpcdeploy.problems import BadInput, Problem
from hpcdeploy.spec import values
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import Document, KeyPath
from hpcdeploy.spec.requirements import Pip, unsafe
from hpcdeploy.spec.suggest import suggest
from hpcdeploy.spec.text import Place

_KEYS = ("name", "prefix", "channels", "dependencies", "variables")
# The channels under which the packages of Anaconda's own repository are served to tools other than
# conda.
_DEFAULTS = ("main", "r")
# Packages whose version is CUDA's, the most telling first.
_CUDA_PACKAGES = (
    "cuda-version",
    "pytorch-cuda",
    "cudatoolkit",
    "cuda-toolkit",
    "cuda",
    "cuda-runtime",
    "cuda-nvcc",
)
# As in py3.8_cuda11.3_0, cuda126_mkl, 1.13.1+cu117, /whl/cu121, cuml-cu11, cupy-cuda12x and
# jax[cuda12].
_CUDA_TAG = re.compile(r"(?<![a-z])cu(?:da)?-?(1[0-9]|9)\.?([0-9])?(?![0-9])")


class CondaPackage(NamedTuple):
    # As typed, with its channel prefix and build string.
    spec: str
    name: str
    channel: str | None
    place: Place


class Cuda(NamedTuple):
    # As the `cuda` key has it: `12`, `12.4`, or `none` for the CPU.
    version: str
    place: Place
    # Whether only pip's part says so. Wheels bring their own CUDA libraries.
    from_pip: bool


@dataclass
class EnvironmentFile:
    """What could be read. If `problems` has an error, that is not all that the file asks for."""

    # All that the solver needs, the most preferred first. A folder is given by its full path.
    channels: tuple[str, ...] = ()
    conda: list[CondaPackage] = field(default_factory=list)
    pip: Pip = field(default_factory=Pip)
    variables: dict[str, str] = field(default_factory=dict)
    cuda: Cuda | None = None
    problems: list[Problem] = field(default_factory=list)


def of(cluster: Cluster, name: str) -> EnvironmentFile | None:
    """The file of that environment, if it has one."""
    path = cluster.spec.environments[name].file
    if not path or not cluster.has_file(path):
        return None
    software = cluster.spec.software
    path = os.path.join(cluster.document.path.parent, os.path.expanduser(path))
    return read(Path(path), software.channels, "channels" in software.model_fields_set)


def read(
    path: Path, configured: tuple[str, ...] = ("conda-forge",), chosen: bool = False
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
            "List its packages under `dependencies:`.",
        )
        return EnvironmentFile(problems=[document.problem((), "invalid", message, remedy)])
    file = EnvironmentFile(problems=[*document.problems, *_unknown_keys(document)])
    for keys, entry in _entries(("dependencies",), data["dependencies"]):
        _dependency(file, document, keys, entry)
    if file.pip.requirements and not any(package.name == "pip" for package in file.conda):
        file.conda.append(CondaPackage("pip", "pip", None, document.place(("dependencies",))))
    _channels(file, document, configured, chosen)
    _variables(file, document)
    file.cuda = next(_cuda_signs(file), None)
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


def _dependency(file: EnvironmentFile, document: Document, keys: KeyPath, entry: Any) -> None:
    place = document.place(keys)
    if isinstance(entry, str):
        _conda_package(file, entry.strip(), place)
    elif not isinstance(entry, dict) or list(entry) != ["pip"]:
        remedy = "Write a package as `- numpy=2.1`, and pip's as a list below `- pip:`."
        file.problems.append(
            place.problem("invalid", "This is neither a package nor a `pip:` section.", remedy)
        )
    elif not entry["pip"]:
        message = "This `pip:` section is empty, so the packages after it are taken from conda."
        file.problems.append(
            place.problem("empty-pip", message, "Indent pip's packages, or remove it.", "warning")
        )
    else:
        for inner, line in _entries((*keys, "pip"), entry["pip"]):
            try:
                file.pip.add(values.text(line), document.place(inner))
            except ValueError:
                message, remedy = (
                    "This is not one line of text.",
                    "Give one requirement, in quotes if it has a colon.",
                )
                file.problems.append(document.place(inner).problem("invalid", message, remedy))


def _conda_package(file: EnvironmentFile, spec: str, place: Place) -> None:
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
    file.conda.append(CondaPackage(spec, parsed.name.normalized, channel, place))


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
        except ValueError:
            message, remedy = "This is not a variable.", "Write `NAME: value` on one indented line."
            file.problems.append(
                document.problem(("variables", name)[: 1 + bool(name)], "invalid", message, remedy)
            )


def _cuda_signs(file: EnvironmentFile) -> Iterator[Cuda]:
    """What the file says about CUDA, the most telling first."""

    def tagged(text: str, place: Place, from_pip: bool) -> Iterator[Cuda]:
        for tag in _CUDA_TAG.finditer(re.sub(r"\+pt[0-9]+", "+", text.lower())):
            yield Cuda(".".join(filter(None, tag.groups())), place, from_pip)

    packages = {package.name: package for package in file.conda}
    for package in filter(None, map(packages.get, _CUDA_PACKAGES)):
        pinned = re.fullmatch(
            r"(?:==)?([0-9]{1,2}(?:\.[0-9]{1,2})?)(\.[0-9*.]*)?",
            MatchSpec(package.spec).version or "",
        )
        if pinned:
            yield Cuda(pinned[1], package.place, False)
    for package in file.conda:
        yield from tagged(
            f"{package.channel} {MatchSpec(package.spec).build}", package.place, False
        )
    if "cpuonly" in packages:
        yield Cuda("none", packages["cpuonly"].place, False)
    texts = [(r.text, r.place) for r in file.pip.requirements] + [
        (o.value or "", o.place) for o in file.pip.options
    ]
    # A full version says more than `cu12`.
    yield from sorted(
        (c for text, place in texts for c in tagged(text, place, True)),
        key=lambda c: "." not in c.version,
    )
    for text, place in texts:
        if re.search(r"\+cpu\b|/whl/cpu\b", text):
            yield Cuda("none", place, True)
