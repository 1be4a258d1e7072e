"""pip's requirements format: the lines of a `pip:` section, and the files that they name with `-r`
and `-c`.
"""

import argparse
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, NoReturn
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.spec.text import MAX_DEPTH, Place, read_text

_COMMENT = re.compile(r"(^|\s)#.*")
_URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_REPOSITORY = re.compile(r"(git|hg|svn|bzr)[+:]")
_PATH = re.compile(r"[./~]|file:|[\w.-]+/|[\w.+-]+\.(whl|zip|tar\.gz)$")
# The user of git+ssh://git@host is no secret; over HTTP a lone user is often a token.
_CREDENTIALS = re.compile(
    r"https?://[^/\s]*@|://[^/\s@]*:[^/\s]*@|://[^/\s]*/t/[^/\s]+/", re.IGNORECASE
)
_PUBLISH = (
    "Build a wheel with `pip wheel`, name its folder with `--find-links`, and ask for it by name."
)


class CondaPackage(NamedTuple):
    # As typed, with its channel prefix and build string.
    spec: str
    name: str
    channel: str | None
    place: Place
    # Those of the file's platforms that its selector leaves.
    platforms: tuple[str, ...]


class PipRequirement(NamedTuple):
    # As pip and uv read it: without comment, options and `-e`.
    text: str
    # Normalised. A URL need not have one.
    name: str | None
    url: str | None
    hashes: tuple[str, ...]
    place: Place
    # For a path on this machine, the line as it was typed. `text` and `url` have the full path.
    typed: str | None = None

    @property
    def parsed(self) -> Requirement:
        """Only of one that has a name."""
        return Requirement(self.text)


class Pin(NamedTuple):
    """A release that uv.lock chose."""

    name: str
    version: str
    marker: str


class GitPin(NamedTuple):
    name: str
    repository: str
    # The branch or tag that was asked for, if any.
    revision: str
    commit: str


class Project(NamedTuple):
    """A pyproject.toml, which uv reads for itself."""

    # None if uv cannot read it, for its name or its encoding.
    file: Path | None
    folder: Path
    # For uv: the extras and groups that are asked for.
    flags: tuple[str, ...]
    # The texts of the requirements that uv finds there.
    implied: frozenset[str]
    # The names under [tool.uv.sources].
    elsewhere: frozenset[str]
    pins: tuple[Pin, ...]
    # Where uv.lock has a release for each of several conflicting extras, all of them.
    either: tuple[Pin, ...]
    commits: tuple[GitPin, ...]
    # Of all that it and uv.lock ask for.
    digest: str


class Own(NamedTuple):
    """A project's own code, which is installed on top of the lock."""

    folder: Path
    # Each is empty if only the build tells.
    name: str
    version: str


class PipOption(NamedTuple):
    # The long form: --index-url, --extra-index-url, --find-links, --trusted-host, --no-binary,
    # --only-binary, or, without a value, --no-index, --pre, --prefer-binary.
    flag: str
    value: str | None
    place: Place


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


_VALUED = (
    "--index-url",
    "--extra-index-url",
    "--find-links",
    "--trusted-host",
    "--no-binary",
    "--only-binary",
)
_SWITCHES = ("--no-index", "--pre", "--prefer-binary")
_BUILD = ("--config-settings", "--global-option", "--install-option")
_SHORT = {
    "--index-url": "-i",
    "--find-links": "-f",
    "--requirement": "-r",
    "--constraint": "-c",
    "--editable": "-e",
}


@cache
def _parser() -> _Parser:
    parser = _Parser(add_help=False)
    for flag in (
        *_VALUED,
        *_BUILD,
        "--requirement",
        "--constraint",
        "--editable",
        "--hash",
        "--use-feature",
    ):
        parser.add_argument(
            flag, *_SHORT.get(flag, "").split(), dest=flag, action="append", default=[]
        )
    for flag in (*_SWITCHES, "--require-hashes"):
        parser.add_argument(flag, dest=flag, action="append_const", const=None, default=[])
    return parser


def unsafe(text: str, place: Place) -> Problem | None:
    """Why this text cannot go into a lock, whatever it means. The message never repeats it."""
    if "${" in text:
        message = (
            "The line uses an environment variable, and a lock must not depend on who makes it."
        )
        return place.problem(
            "unlockable", message, "Write the value out. Credentials go in ~/.netrc."
        )
    if _CREDENTIALS.search(text):
        message = "A URL holds a password or a token, which would be copied into the lock."
        return place.problem("secret", message, "Remove it, and give it in ~/.netrc.")
    return None


@dataclass
class Pip:
    """What pip would be asked for, in the order of the files and with nothing twice."""

    requirements: list[PipRequirement] = field(default_factory=list)
    constraints: list[PipRequirement] = field(default_factory=list)
    options: list[PipOption] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # Whether the lines come from a pyproject.toml or a requirements.txt. Those know nothing of
    # conda, so a framework among them may be taken from there.
    from_project: bool = False
    project: Project | None = None
    # The indexes that its sources name. uv finds them there.
    project_indexes: list[PipOption] = field(default_factory=list)
    own: Own | None = None
    # If the project's build back end works out its dependencies, a digest of the files it reads.
    dynamic: str = ""
    # What the project's .python-version asks for.
    python_version: CondaPackage | None = None
    # The paths that were typed in full, and so do not move with the repository.
    absolute: list[Path] = field(default_factory=list)
    _seen: set[tuple[object, ...]] = field(default_factory=set, repr=False, compare=False)

    @property
    def is_asked(self) -> bool:
        return bool(self.requirements or self.own or self.dynamic)

    def add(
        self, line: str, place: Place, constraint: bool = False, within: tuple[str, ...] = ()
    ) -> None:
        """Read one line. Paths in it are relative to the file of `place`."""
        if not (line := _COMMENT.sub("", line).strip()):
            return
        if problem := unsafe(line, place):
            self.problems.append(problem)
            return
        text, *rest = re.split(r"(?:^|\s)(?=-)", line, maxsplit=1)
        try:
            options = vars(_parser().parse_args(shlex.split(rest[0]) if rest else []))
        except ValueError as error:
            message = f"pip cannot read this line: {error}."
            self.problems.append(
                place.problem("invalid", message, "Give one requirement or option on each line.")
            )
            return
        if flag := next((flag for flag in _BUILD if options[flag]), None):
            self.problems.append(
                place.problem("unlockable", f"A lock cannot hold a build with {flag}.", _PUBLISH)
            )
        elif wanted := text.strip() or next(map(_editable, options["--editable"]), ""):
            self._requirement(wanted, tuple(options["--hash"]), place, constraint)
        for flag in ("--requirement", "--constraint"):
            for name in options[flag]:
                self._follow(name, place, flag == "--constraint", within)
        for flag in (*_VALUED, *_SWITCHES):
            for value in options[flag]:
                if flag == "--find-links" and not _URL.match(value):
                    value = str(self._path(value, place))
                if self._is_new(flag, value):
                    self.options.append(PipOption(flag, value, place))

    def read(self, path: Path, constraint: bool = False, within: tuple[str, ...] = ()) -> None:
        """Read a requirements file."""
        try:
            for number, line in _joined(read_text(path)):
                self.add(line, Place(str(path), number), constraint, within)
        except BadInput as refused:
            self.problems += refused.problems

    def _path(self, typed: str, place: Place) -> Path:
        path = Path(os.path.abspath(Path(place.file).parent / os.path.expanduser(typed)))
        if typed.startswith(("/", "~")):
            self.absolute.append(path)
        return path

    def _is_new(self, *key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _requirement(
        self, text: str, hashes: tuple[str, ...], place: Place, constraint: bool
    ) -> None:
        name, url = (
            None,
            text if _URL.match(text) or _PATH.match(text) or text.startswith("git+") else None,
        )
        if url and (egg := re.search(r"[#&]egg=([\w.-]+(\[[\w,.-]*\])?)", url)):
            text = f"{egg[1]} @ {url.replace(egg[0], '').replace('&', '#', '#' in egg[0])}"
        if text != url:
            try:
                parsed = Requirement(text)
            except (InvalidRequirement, RecursionError):
                remedy = "Write it as `numpy`, `numpy==2.1` (with two = signs) or `name @ URL`."
                self.problems.append(
                    place.problem("invalid", f"{text[:80]!r} is not a pip requirement.", remedy)
                )
                return
            name, url = canonicalize_name(parsed.name), parsed.url
        line = PipRequirement(text, name, url, hashes, place)
        if url and _REPOSITORY.match(url) and not url.startswith("git+"):
            message = f"{url} is not a git+ address, so it cannot be pinned."
            self.problems.append(place.problem("unlockable", message, _PUBLISH))
            return
        if url and _PATH.match(url):
            try:
                line = self._local(line, url)
            except BadInput as refused:
                self.problems += refused.problems
                return
        if self._is_new(constraint, line.text):
            kept = self.constraints if constraint else self.requirements
            kept.append(line)

    def _local(self, line: PipRequirement, url: str) -> PipRequirement:
        """With the full path, and with the name that the wheel or the project gives itself."""
        parts = re.fullmatch(r"(.*?)(\[[\w\s,.-]*\])?(?:\s*;(.*))?", url)
        assert parts
        typed, extras, marker = parts[1], parts[2] or "", parts[3]
        if typed.startswith("file:"):
            typed = unquote(re.sub("^file:(//)?", "", typed))
        path, name = self._path(typed, line.place), line.name
        if name:
            extras = f"[{','.join(sorted(line.parsed.extras))}]".replace("[]", "")
            marker = str(line.parsed.marker or "")
        if not os.path.exists(path):
            message, remedy = f"There is no {typed}.", "Give its path from this file's folder."
            raise BadInput(line.place.problem("no-file", message, remedy))
        if path.is_dir() and not any((path / f).exists() for f in ("pyproject.toml", "setup.py")):
            message = f"The folder {typed!r} has no pyproject.toml and no setup.py."
            remedy = "Name a Python project. For a folder of wheels, use `--find-links`."
            raise BadInput(line.place.problem("no-file", message, remedy))
        name = name or _own_name(path)
        text = f"{name}{extras} @ {path.as_uri()}" if name else f"{path.as_uri()}{extras}"
        text += f" ; {marker}" if marker else ""
        try:
            name = canonicalize_name(Requirement(text).name) if name else None
        except InvalidRequirement:
            message = f"{line.text[:80]!r} is not a pip requirement."
            remedy = "Check the project's name, the extras and the marker."
            raise BadInput(line.place.problem("invalid", message, remedy)) from None
        return line._replace(text=text, name=name, url=path.as_uri(), typed=line.text)

    def _follow(self, name: str, place: Place, constraint: bool, within: tuple[str, ...]) -> None:
        path = Path(place.file).parent / os.path.expanduser(name := re.sub("^file:(//)?", "", name))
        if _URL.match(name):
            message = f"{name} can change without the lock knowing."
            self.problems.append(
                place.problem("unlockable", message, "Keep a copy beside this file, and name that.")
            )
        elif not os.path.isfile(path):
            remedy = "Give its path from this file's folder."
            self.problems.append(place.problem("no-file", f"There is no file {name}.", remedy))
        elif (real := os.path.realpath(path)) in within or len(within) >= MAX_DEPTH:
            message = f"{name} includes itself, or files nest more than {MAX_DEPTH} deep."
            self.problems.append(place.problem("limit", message, "Remove this line."))
        elif self._is_new("file", constraint, real):
            self.read(path, constraint, (*within, real))


def _joined(text: str) -> Iterator[tuple[int, str]]:
    """Lines with their continuations, each under the number of its first."""
    parts: list[str] = []
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        line = _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number - len(parts) + 1, "".join(parts)
            parts = []


def _editable(given: str) -> str:
    """`-e` takes a path or a URL, never a name."""
    return given if _PATH.match(given) or ":" in given else f"./{given}"


def _own_name(path: Path) -> str | None:
    """The name that a wheel or a project gives itself, where that can be told without a build."""
    if path.suffix == ".whl":
        return path.name.partition("-")[0]
    try:
        return str(tomllib.loads(read_text(path / "pyproject.toml"))["project"]["name"])
    except (BadInput, tomllib.TOMLDecodeError, LookupError, TypeError):
        return None


def conda_versions(specifiers: SpecifierSet) -> str:
    """A range of pip's, as conda writes it."""
    parts = (re.sub(r"\+.*", "", str(part)).replace("===", "==") for part in specifiers)
    return ",".join(sorted(part.removeprefix("==") if "*" in part else part for part in parts))
