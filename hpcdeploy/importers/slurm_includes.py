"""Finds the files that Slurm's configuration includes, also in a copy of a site's folder."""

import glob
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hpcdeploy.base import hostlist
from hpcdeploy.base.problems import BadInput
from hpcdeploy.base.suggest import sentences
from hpcdeploy.base.text import UNREADABLE
from hpcdeploy.importers.site import Site
from hpcdeploy.schedulers.slurm import syntax
from hpcdeploy.schedulers.slurm.syntax import Line
from hpcdeploy.spec.text import MAX_BYTES, MAX_DEPTH, Place, read_text

MAX_INCLUDES = 10_000
_USUAL_FOLDERS = ("/etc/slurm/", "/etc/slurm-llnl/")


class Files(Protocol):
    """The machine that the configuration lies on."""

    def read(self, path: str) -> str | None:
        """None if there is no such file."""

    def matching(self, pattern: str) -> list[str] | None:
        """In order. None if this is a copy that lacks the pattern's folder."""

    def label(self, path: str) -> str: ...


class LocalFiles:
    def read(self, path: str) -> str | None:
        return read_text(Path(path)) if os.path.exists(path) else None

    def matching(self, pattern: str) -> list[str] | None:
        return sorted(glob.glob(pattern)) if glob.glob(os.path.dirname(pattern) or ".") else None

    def label(self, path: str) -> str:
        return path


class Reader:
    """Reads slurm.conf and the files beside it, and holds them all to the limits."""

    def __init__(self, files: Files, conf: str, site: Site, version: str) -> None:
        # That of the Slurm which reads the files, or else the oldest that it could be.
        self.version = version
        self.files, self.conf, self.site = files, conf, site
        self.folder = posixpath.dirname(conf)
        self._cluster = ""
        self._bytes = self._includes = self._names = 0

    def beside(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def lines(self, path: str, text: str, within: tuple[str, ...] = ()) -> Iterator[Line]:
        for line in syntax.lines(text, self.files.label(path)):
            if line.include:
                inner = (*within, posixpath.normpath(path))
                yield from self._included(line.include, line.place, inner)
                continue
            if any(UNREADABLE in pair.key + pair.text for pair in line.pairs):
                message = "A value has a character that is not UTF-8."
                raise BadInput(line.place.problem("encoding", message, "Save the file as UTF-8."))
            if name := syntax.table(line.pairs).get("clustername"):
                self._cluster = name.text
            yield line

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
        for path in self.candidates(name.replace("%c", self._cluster.lower())):
            if (text := self.files.read(path)) is not None:
                break
        else:
            remedy = "Copy it beside slurm.conf, or remove the line."
            raise BadInput(place.problem("no-file", f"There is no file {name[:200]}.", remedy))
        self.count_include(path, text, place, within)
        yield from self.lines(path, text, within)

    def count_include(self, path: str, text: str, place: Place, within: tuple[str, ...]) -> None:
        self._bytes, self._includes = self._bytes + len(text), self._includes + 1
        if posixpath.normpath(path) in within:
            message = f"{posixpath.basename(path)} includes itself."
            raise BadInput(place.problem("limit", message, "Remove this line."))
        if len(within) > MAX_DEPTH or self._includes > MAX_INCLUDES or self._bytes > MAX_BYTES:
            message = (
                f"Includes nest more than {MAX_DEPTH} deep, number more than {MAX_INCLUDES:,}, "
                f"or hold more than {MAX_BYTES // 2**20} MiB."
            )
            raise BadInput(
                place.problem("limit", message, "Check that no file is included again and again.")
            )

    def candidates(self, name: str, as_pattern: bool = False) -> list[str]:
        """A copy of a site's folder still names its files by where they lie at the site."""
        folder = glob.escape(self.folder) if as_pattern else self.folder
        if not name.startswith("/"):
            return [posixpath.join(folder, name)]
        parts = [part for part in name.split("/") if part][-MAX_DEPTH:]
        # Without its own folder, `*.conf` would match slurm.conf.
        starts = range(len(parts) - 1 if as_pattern else len(parts))
        copies = [posixpath.join(folder, *parts[start:]) for start in starts]
        if as_pattern and posixpath.dirname(name) + "/" in _USUAL_FOLDERS:
            copies.append(posixpath.join(folder, parts[-1]))
        # This machine may have a Slurm of its own in the usual place.
        is_copy = name.startswith(_USUAL_FOLDERS) and not os.path.abspath(self.conf).startswith(
            _USUAL_FOLDERS
        )
        return [*copies, name] if is_copy else [name, *copies]
