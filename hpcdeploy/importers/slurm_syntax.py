"""Reads Slurm's configuration syntax as Slurm does: comments, continuations, escapes, includes and
key=value.
"""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from hpcdeploy.agent import hostlist
from hpcdeploy.agent.problems import BadInput
from hpcdeploy.agent.suggest import sentences
from hpcdeploy.importers.site import Site
from hpcdeploy.spec.text import MAX_BYTES, MAX_DEPTH, Place, read_text

MAX_INCLUDES = 10_000
_PAIR = re.compile(r'\s*([A-Za-z0-9_.]+)\s*[-*+/]?=\s*(?:"([^"]*)"|(\S+)|$)(?:\s|$)', re.ASCII)
_BEFORE_COMMENT = re.compile(r"(?:[^\\#]+|\\.?)*+")
_USUAL_FOLDERS = ("/etc/slurm/", "/etc/slurm-llnl/")


class Files(Protocol):
    """The machine that the configuration lies on."""

    def read(self, path: str) -> str | None:
        """None if there is no such file."""

    def label(self, path: str) -> str: ...


class LocalFiles:
    def read(self, path: str) -> str | None:
        return read_text(Path(path)) if os.path.exists(path) else None

    def label(self, path: str) -> str:
        return path


class Line(NamedTuple):
    pairs: list[tuple[str, str]]
    text: str
    place: Place


class Reader:
    """Reads slurm.conf and the files beside it, and holds them all to the limits."""

    def __init__(self, files: Files, conf: str, site: Site) -> None:
        self.files, self.conf, self.site = files, conf, site
        self.folder = posixpath.dirname(conf)
        self._cluster = ""
        self._bytes = self._includes = self._names = 0

    def beside(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def lines(self, path: str, text: str, within: tuple[str, ...] = ()) -> Iterator[Line]:
        label = self.files.label(path)
        for number, line in _logical_lines(text):
            place = Place(label, number)
            if include := re.fullmatch(
                r"\s*include\s+([^\s=]\S*)\s*", _unescaped(line), re.IGNORECASE
            ):
                yield from self._included(include[1], place, (*within, posixpath.normpath(path)))
                continue
            pairs = _pairs(_unescaped(line), place)
            self._cluster = next(
                (value for key, value in pairs if key.lower() == "clustername"), self._cluster
            )
            yield Line(pairs, line.strip(), place)

    def names(self, text: str, place: Place) -> list[str]:
        """Expands a list of hosts, addresses or devices."""
        try:
            self.count(number := hostlist.count(text), place, check_each=True)
            return hostlist.expand_words(text) if number else []
        except ValueError as error:
            raise BadInput(place.problem("syntax", *sentences(error))) from None

    def count(self, names: int, place: Place, check_each: bool = False) -> None:
        self._names += names
        if check_each and names > hostlist.MAX_HOSTS:
            message = f"The line names more than {hostlist.MAX_HOSTS:,} hosts."
            raise BadInput(place.problem("limit", message, "Check the range."))
        if self._names > hostlist.MAX_NAMES:
            message = f"The lists of hosts hold more than {hostlist.MAX_NAMES:,} names in all."
            raise BadInput(place.problem("limit", message, "Check the ranges."))

    def _included(self, name: str, place: Place, within: tuple[str, ...]) -> Iterator[Line]:
        if "*" in name:
            self.site.drop(
                place,
                f"`include {name}`",
                "Slurm reads no patterns",
                "Include each file by its name.",
            )
            return
        for path in self._candidates(name.replace("%c", self._cluster.lower())):
            if (text := self.files.read(path)) is not None:
                break
        else:
            remedy = "Copy it beside slurm.conf, or remove the line."
            raise BadInput(place.problem("no-file", f"There is no file {name[:200]}.", remedy))
        self._bytes, self._includes = self._bytes + len(text), self._includes + 1
        if posixpath.normpath(path) in within:
            raise BadInput(place.problem("limit", f"{name} includes itself.", "Remove this line."))
        if len(within) > MAX_DEPTH or self._includes > MAX_INCLUDES or self._bytes > MAX_BYTES:
            message = (
                f"Includes nest more than {MAX_DEPTH} deep, number more than {MAX_INCLUDES:,}, "
                f"or hold more than {MAX_BYTES // 2**20} MiB."
            )
            raise BadInput(
                place.problem("limit", message, "Check that no file is included again and again.")
            )
        yield from self.lines(path, text, within)

    def _candidates(self, name: str) -> list[str]:
        """A copy of a site's folder still names its files by where they lie at the site."""
        if not name.startswith("/"):
            return [self.beside(name)]
        parts = [part for part in name.split("/") if part][-MAX_DEPTH:]
        copies = [self.beside("/".join(parts[start:])) for start in range(len(parts))]
        # This machine may have a Slurm of its own in the usual place.
        is_copy = name.startswith(_USUAL_FOLDERS) and not os.path.abspath(self.conf).startswith(
            _USUAL_FOLDERS
        )
        return [*copies, name] if is_copy else [name, *copies]


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines without comments and with their continuations, each under the number of its first."""
    parts: list[str] = []
    for number, raw in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        line = found[0].rstrip() if (found := _BEFORE_COMMENT.match(raw)) else ""
        continues = (len(line) - len(line.rstrip("\\"))) % 2
        parts.append(line[:-1] if continues else line)
        if not continues:
            if (joined := "".join(parts)).strip():
                yield number - len(parts) + 1, joined
            parts = []


def _unescaped(line: str) -> str:
    return re.sub(r"\\(.)", r"\1", line)


def _pairs(line: str, place: Place) -> list[tuple[str, str]]:
    pairs: list[tuple[str, str]] = []
    position, line = 0, line.rstrip()
    if re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]", line):
        raise BadInput(place.problem("syntax", "The line holds a control character.", "Delete it."))
    if "\xa0" in line:
        message = "The line holds a no-break space, as text from a web page does."
        raise BadInput(place.problem("syntax", message, "Replace it with a plain space."))
    while position < len(line):
        if not (pair := _PAIR.match(line, position)):
            raise BadInput(place.problem("syntax", *_why_not(line, pairs[0][0] if pairs else None)))
        pairs.append((pair[1], pair[2] or pair[3] or ""))
        position = pair.end()
    return pairs


def _why_not(line: str, first_key: str | None) -> tuple[str, str]:
    # The line itself stays out of the message, since it may hold a password.
    if "{{" in line or "{%" in line:
        return (
            "The line is part of a template.",
            "Give the file that the template made, from a host's /etc/slurm.",
        )
    if line.lstrip().startswith("```"):
        return "The line is a Markdown fence.", "Delete it."
    if first_key:
        message = f"The line of {first_key} has a word that is not `Key=value`."
        return message, "Put quotes around a value with spaces, and # before a comment."
    return "Slurm cannot read this line.", "Write it as `Key=value`, or put # before a comment."
