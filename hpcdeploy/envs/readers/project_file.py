"""Reads a Python project's pyproject.toml, and the uv.lock beside it.

uv reads the same file again when it resolves, so `[tool.uv]` means here what it means to uv. This
module learns only what is needed to lint the file, and to tell whether a lock still satisfies it.
"""

import hashlib
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, urlsplit

from packaging.markers import InvalidMarker, Marker
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import BaseModel, Field, ValidationError

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.envs.readers import poetry_versions
from hpcdeploy.envs.readers.requirements import (
    CondaPackage,
    GitPin,
    Own,
    Pin,
    Pip,
    PipOption,
    Project,
    unsafe,
)
from hpcdeploy.spec.text import Place, read_text
from hpcdeploy.spec.values import as_list

_T = TypeVar("_T")
_M = TypeVar("_M", bound=BaseModel)


class _Table(BaseModel, defer_build=True):
    name: str
    version: str = ""
    dependencies: list[str] = []
    dynamic: list[str] = []
    requires_python: str = Field("", alias="requires-python")
    optional: dict[str, list[str]] = Field({}, alias="optional-dependencies")


class _Uv(BaseModel, defer_build=True, extra="allow"):
    package: bool | None = None
    sources: dict[str, Any] = {}


class _Poetry(BaseModel, defer_build=True):
    dependencies: dict[str, Any] = {}


class _Tools(BaseModel, defer_build=True):
    poetry: _Poetry = Field(default_factory=_Poetry)
    uv: _Uv = Field(default_factory=_Uv)


class _PyProject(BaseModel, defer_build=True):
    project: _Table | None = None
    build_system: dict[str, Any] | None = Field(None, alias="build-system")
    tool: _Tools = Field(default_factory=_Tools)
    groups: dict[str, list[str | dict[str, str]]] = Field({}, alias="dependency-groups")


class _UvPackage(BaseModel, defer_build=True):
    name: str
    version: str | None = None
    source: dict[str, str]
    markers: list[str] = Field([], alias="resolution-markers")


class _UvLock(BaseModel, defer_build=True):
    version: int
    package: list[_UvPackage] = []


class ProjectFile(NamedTuple):
    pip: Pip
    python: SpecifierSet
    python_place: Place


def read(path: Path, extras: Sequence[str] = (), groups: Sequence[str] = ()) -> ProjectFile:
    """Raises BadInput if it is no project file at all. Lesser faults are in `pip.problems`."""
    text = read_text(path)
    content = _parsed(path, text, _PyProject)
    pip, whole = Pip(from_project=True), Place(str(path))

    def place_of(words: str) -> Place:
        found = re.search(rf"""(?m)(?:^|["']){re.escape(words)}(?![\w.-])""", text)
        return Place(str(path), text.count("\n", 0, found.start()) + 1 if found else None)

    def poetrys_python() -> ProjectFile:
        typed = content.tool.poetry.dependencies.get("python", "*")
        place = place_of("python") if typed != "*" else whole
        try:
            return ProjectFile(pip, poetry_versions.specifiers(str(typed)), place)
        except ValueError:
            message = f"Poetry's range for Python, {str(typed)[:80]!r}, is not read."
            remedy = "Write it as one range, or put `python=3.12` under `packages`."
            pip.problems.append(place.problem("not-read", message, remedy, "warning"))
            return ProjectFile(pip, SpecifierSet(), whole)

    # Other tools read the file too, where there is code to build or a setting of uv's.
    is_standard = path.name == "pyproject.toml" and text.encode() in path.read_bytes()
    table = content.project
    uv_settings = content.tool.uv.model_fields_set - {"package"}
    # As for uv, a project with no build system is only a list of dependencies.
    is_built = content.tool.uv.package
    if is_built is None:
        is_built = content.build_system is not None
    pip.python_version = _python_version(path.with_name(".python-version"), pip)
    folder = Path(os.path.abspath(path.parent))
    if not is_standard and (is_built or uv_settings):
        message = "uv and the project's build read only a file named pyproject.toml, in UTF-8."
        raise BadInput(whole.problem("invalid", message, "Save it so."))

    if not table:
        if not content.build_system and not path.with_name("setup.py").exists():
            remedy = "List the packages as `dependencies` under `[project]`."
            raise BadInput(whole.problem("invalid", "It has no [project] table.", remedy))
        # As with Poetry or setup.py: only the build back end knows what it needs.
        pip.add(f".[{','.join(extras)}]" if extras else ".", whole)
        pip.own = Own(folder, "", "")
        pip.dynamic = _build_files(folder)
        for line in _of_groups(content, groups, whole):
            pip.add(line, place_of(line))
        return poetrys_python()

    settings = content.tool.uv.model_dump_json(indent=1)
    if problem := unsafe(settings, place_of("[tool.uv")):
        raise BadInput(problem)
    name = canonicalize_name(table.name)
    chosen = _of_groups(content, groups, whole)
    for line in _expanded([*table.dependencies, *chosen], table, extras, whole):
        pip.add(line, place_of(line))
    elsewhere = frozenset(map(canonicalize_name, content.tool.uv.sources))
    implied = frozenset(line.text for line in pip.requirements if is_standard)
    pins, commits = _uv_lock(path.with_name("uv.lock"), pip)
    asked: list[object] = [table.dependencies, table.optional, settings, pins, commits]
    if extras or groups:
        asked += [sorted(extras), chosen]
    digest = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
    flags = [f"--extra={extra}" for extra in extras]
    flags += [f"--group={folder / path.name}:{group}" for group in groups]
    releases = Counter(pin.name for pin in pins)
    has_conflicts = "conflicts" in content.tool.uv.model_fields_set
    pip.project = Project(
        file=folder / path.name if is_standard else None,
        folder=folder,
        flags=tuple(flags) if is_standard else (),
        implied=implied,
        elsewhere=elsewhere,
        pins=tuple(pin for pin in pins if not has_conflicts or releases[pin.name] == 1),
        either=tuple(pin for pin in pins if has_conflicts and releases[pin.name] > 1),
        commits=commits,
        digest=digest,
    )
    pip.project_indexes = [
        PipOption("--index", url, place_of(url))
        for url in _used_indexes(content.tool.uv, pip, {*extras}, {*groups})
    ]
    if is_built:
        pip.own = Own(folder, name, table.version)
    if {"dependencies", "optional-dependencies"} & {*table.dynamic}:
        pip.dynamic = _build_files(folder)
    if not table.requires_python:
        return poetrys_python()
    python_place = place_of("requires-python")
    try:
        return ProjectFile(pip, SpecifierSet(table.requires_python), python_place)
    except InvalidSpecifier:
        message = f"{table.requires_python[:80]!r} is not a range of versions."
        raise BadInput(python_place.problem("invalid", message, 'Write it as ">=3.11".')) from None


def _lookup(kind: str, name: str, known: Mapping[str, list[_T]], place: Place) -> list[_T]:
    by_name = {canonicalize_name(key): entries for key, entries in known.items()}
    if (entries := by_name.get(canonicalize_name(name))) is None:
        message = f"The project has no {kind} {name!r}."
        remedy = suggest(name, known, f"Declare it, or remove it from `{kind}s`.")
        raise BadInput(place.problem("unknown-reference", message, remedy))
    return entries


def _of_groups(content: _PyProject, names: Sequence[str], place: Place) -> list[str]:
    known = dict(content.groups)
    if isinstance(older := (content.tool.uv.model_extra or {}).get("dev-dependencies"), list):
        known["dev"] = [*known.get("dev", []), *map(str, older)]
    lines = []
    pending = list(dict.fromkeys(names))
    for name in pending:
        for entry in _lookup("group", name, known, place):
            if isinstance(entry, str):
                lines.append(entry)
            elif (included := entry.get("include-group", "")) not in pending:
                pending.append(included)
    return lines


def _expanded(lines: list[str], table: _Table, extras: Sequence[str], place: Place) -> list[str]:
    """With the lines of the extras, and of those that a line such as `itself[gpu]` asks for."""
    if "optional-dependencies" in table.dynamic:
        return lines
    found = []
    seen: set[str] = set()
    pending = [*lines, f"{table.name}[{','.join(extras)}]"]
    for line in pending:
        itself = re.fullmatch(r"\s*([\w.-]+)\s*\[([^]]*)\]\s*(;.*)?", line)
        if not itself or canonicalize_name(itself[1]) != canonicalize_name(table.name):
            found.append(line)
            continue
        for extra in filter(None, map(str.strip, itself[2].split(","))):
            # One with a marker may not apply. uv decides that.
            if extra not in seen and not itself[3]:
                seen.add(extra)
                pending += _lookup("extra", extra, table.optional, place)
    return found


def _used_indexes(settings: _Uv, pip: Pip, extras: set[str], groups: set[str]) -> Iterator[str]:
    """The URLs of the indexes that a requirement's source names, on Linux."""
    listed = (settings.model_extra or {}).get("index")
    urls = {i.get("name"): str(i.get("url")) for i in as_list(listed or []) if isinstance(i, dict)}
    asked = {line.name for line in pip.requirements}
    for name, given in settings.sources.items():
        for source in as_list(given) if canonicalize_name(name) in asked else ():
            if (
                isinstance(source, dict)
                and source.get("extra") in (None, *extras)
                and source.get("group") in (None, *groups)
                and _holds_on_linux(str(source.get("marker", "")))
                and (url := urls.get(str(source.get("index"))))
            ):
                yield url


def _holds_on_linux(marker: str) -> bool:
    linux = {"os_name": "posix", "platform_system": "Linux", "sys_platform": "linux"}
    try:
        # With anything else in it, only the solved lock can tell.
        is_simple = not re.search("python|machine|extra", marker)
        return not marker or (is_simple and Marker(marker).evaluate(linux))
    except InvalidMarker:
        return False


def _python_version(path: Path, pip: Pip) -> CondaPackage | None:
    lines = read_text(path).splitlines() if path.is_file() else []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        place = Place(str(path), number)
        if found := re.fullmatch(r"(?:c?python[-@]?)?(3(?:\.[0-9]+){0,2})", line):
            return CondaPackage(f"python {found[1]}.*", "python", None, place, ())
        message = f"{line[:80]!r} is not a version of CPython, and is not read."
        pip.problems.append(place.problem("not-read", message, "Write it as 3.12.", "warning"))
        break
    return None


def _build_files(folder: Path) -> str:
    """A digest of the files in which a build back end may find the dependencies."""
    patterns = ("pyproject.toml", "setup.py", "setup.cfg", "*requirements*", "requirements/*")
    files = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    texts = [read_text(path).splitlines() for path in files]
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


def _parsed(path: Path, text: str, model: type[_M]) -> _M:
    try:
        return model.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"at line ([0-9]+)", str(error))
        place = Place(str(path), int(line[1]) if line else None)
        message = f"This is not valid TOML: {error}."
        raise BadInput(place.problem("invalid", message, "Correct it.")) from None
    except ValidationError as invalid:
        first = invalid.errors()[0]
        key = ".".join(map(str, first["loc"]))
        problem = Problem("invalid", f"{first['msg']}.", "Correct it.", file=str(path), path=key)
        raise BadInput(problem) from None


def _uv_lock(path: Path, pip: Pip) -> tuple[tuple[Pin, ...], tuple[GitPin, ...]]:
    if not path.exists():
        return (), ()
    lock = _parsed(path, read_text(path), _UvLock)
    if lock.version != 1:
        message = f"It has format {lock.version}, and this hpcdeploy reads format 1."
        raise BadInput(Place(str(path)).problem("newer-format", message, "Upgrade hpcdeploy."))
    pins, commits = [], []
    for package in lock.package:
        if "registry" in package.source and package.version:
            marker = " or ".join(f"({marker})" for marker in package.markers)
            pins.append(Pin(package.name, package.version, marker))
        elif "git" in package.source:
            url = urlsplit(package.source["git"])
            query = dict(parse_qsl(url.query))
            revision = query.get("rev") or query.get("tag") or query.get("branch") or ""
            commits.append(
                GitPin(
                    package.name,
                    url._replace(query="", fragment="").geturl(),
                    revision,
                    url.fragment,
                )
            )
    for line in pip.requirements:
        if not line.name or line.parsed.marker:
            continue
        versions = [package.version for package in lock.package if package.name == line.name]
        if not any(not v or line.parsed.specifier.contains(v, True) for v in versions):
            message = f"uv.lock does not satisfy {line.text!r}."
            pip.problems.append(line.place.problem("stale-lock", message, "Run `uv lock`."))
    return tuple(pins), tuple(commits)
