"""Reads a Python project's pyproject.toml, and the uv.lock beside it.

uv reads the same file again when it resolves, so `[tool.uv]` means here what it means to uv. This
module learns only what is needed to lint the file, and to tell whether a lock still satisfies it.
"""

import hashlib
import json
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import BaseModel, Field, ValidationError

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.envs.readers import poetry_versions
from hpcdeploy.envs.readers.requirements import GitPin, Pin, Pip, Project, unsafe
from hpcdeploy.spec.text import Place, read_text

_M = TypeVar("_M", bound=BaseModel)


class _Table(BaseModel, defer_build=True):
    name: str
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


def read(path: Path) -> ProjectFile:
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
            remedy = "Write it as one range, or set the environment's `python`."
            pip.problems.append(place.problem("not-read", message, remedy, "warning"))
            return ProjectFile(pip, SpecifierSet(), whole)

    # Other tools read the file too, where there is code to build or a setting of uv's.
    is_standard = path.name == "pyproject.toml" and text.encode() in path.read_bytes()
    table = content.project
    uv_settings = content.tool.uv.model_fields_set - {"package"}
    is_built = _is_package(path.parent, content, table) if table else content.build_system
    if not is_standard and (is_built or uv_settings):
        message = "uv and the project's build read only a file named pyproject.toml, in UTF-8."
        raise BadInput(whole.problem("invalid", message, "Save it so."))

    if not table:
        if not content.build_system and not path.with_name("setup.py").exists():
            remedy = "List the packages as `dependencies` under `[project]`."
            raise BadInput(whole.problem("invalid", "It has no [project] table.", remedy))
        # As with Poetry or setup.py: only the build back end knows what it needs.
        pip.add(".", whole)
        return poetrys_python()

    settings = content.tool.uv.model_dump_json(indent=1)
    if problem := unsafe(settings, place_of("[tool.uv")):
        raise BadInput(problem)
    for line in table.dependencies:
        pip.add(line, place_of(line))
    elsewhere = frozenset(map(canonicalize_name, content.tool.uv.sources))
    implied = frozenset(line.text for line in pip.requirements if is_standard)
    pins, commits = _uv_lock(path.with_name("uv.lock"), pip)
    asked = json.dumps([table.dependencies, table.optional, settings, pins, commits])
    digest = hashlib.sha256(asked.encode()).hexdigest()[:16]
    for_uv = path.absolute() if is_standard else None
    pip.project = Project(for_uv, implied, elsewhere, pins, commits, digest)
    if is_built:
        pip.add(".", whole)
    if not table.requires_python:
        return poetrys_python()
    python_place = place_of("requires-python")
    try:
        return ProjectFile(pip, SpecifierSet(table.requires_python), python_place)
    except InvalidSpecifier:
        message = f"{table.requires_python[:80]!r} is not a range of versions."
        raise BadInput(python_place.problem("invalid", message, 'Write it as ">=3.11".')) from None


def _is_package(folder: Path, content: _PyProject, table: _Table) -> bool:
    """Whether the project has code to install, besides its dependencies."""
    if content.tool.uv.package is not None:
        return content.tool.uv.package
    module = canonicalize_name(table.name).replace("-", "_")
    signs = ("setup.py", f"src/{module}", f"{module}/__init__.py", f"{module}.py")
    return bool(content.build_system) or any((folder / sign).exists() for sign in signs)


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
