"""pip's requirements format: the lines of a `pip:` section, and the files that they name with `-r`
and `-c`.
"""

import argparse
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, NoReturn

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from hpcdeploy.agent.problems import BadInput, Problem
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


class PipRequirement(NamedTuple):
    # As pip and uv read it: without comment, options and `-e`.
    text: str
    # Normalised. A URL need not have one.
    name: str | None
    url: str | None
    hashes: tuple[str, ...]
    place: Place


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
    _seen: set[tuple[object, ...]] = field(default_factory=set, repr=False, compare=False)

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
        elif wanted := text.strip() or next(iter(options["--editable"]), ""):
            self._requirement(wanted, tuple(options["--hash"]), place, constraint)
        for flag in ("--requirement", "--constraint"):
            for name in options[flag]:
                self._follow(name, place, flag == "--constraint", within)
        for flag in (*_VALUED, *_SWITCHES):
            for value in options[flag]:
                if flag == "--find-links" and not _URL.match(value):
                    value = os.path.abspath(Path(place.file).parent / os.path.expanduser(value))
                if self._is_new(flag, value):
                    self.options.append(PipOption(flag, value, place))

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
        if url and (reason := _unlockable(url)):
            self.problems.append(place.problem("unlockable", *reason))
            return
        if url and not url.partition("#")[0].endswith(".whl"):
            message = f"{url} is source code, and `lock` takes only wheels."
            self.problems.append(place.problem("unlockable", message, _PUBLISH, "warning"))
        if self._is_new(constraint, text):
            kept = self.constraints if constraint else self.requirements
            kept.append(PipRequirement(text, name, url, hashes, place))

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
            try:
                for number, line in _joined(read_text(path)):
                    self.add(line, Place(str(path), number), constraint, (*within, real))
            except BadInput as refused:
                self.problems += refused.problems


def _joined(text: str) -> Iterator[tuple[int, str]]:
    """Lines with their continuations, each under the number of its first."""
    parts: list[str] = []
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        line = _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number - len(parts) + 1, "".join(parts)
            parts = []


def _unlockable(url: str) -> tuple[str, str] | None:
    if _PATH.match(url) or url.startswith("git+file:"):
        return f"{url!r} is a folder or file on this machine, which a lock cannot hold.", _PUBLISH
    if not _REPOSITORY.match(url):
        return None
    if not url.startswith("git"):
        return f"{url} is not a git repository, so it cannot be pinned.", _PUBLISH
    if not re.search(r"@[0-9a-f]{40}($|[#\s;])", url):
        return f"{url} names no commit, so it can change.", f"Choose a commit. {_PUBLISH}"
    return None
