"""Listings of Slurm's that no text can break.

Slurm prints a job's name or a node's reason as it was given, line breaks and all. So each field
is followed by a mark that is drawn at random, and that the text therefore cannot hold. JSON would
need a plugin that not every build has, and has another shape in each release.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from hpcdeploy.agent.schedulers.interface import call, environment

MARK = f"|{os.urandom(8).hex()}|"
_SETTINGS = ("SQUEUE_", "SINFO_", "SACCT_", "SLURM_TIME_FORMAT")
_ANY_MARK = re.compile(r"\|[0-9a-f]{16}\|")


def short_format(*codes: str) -> str:
    """For --format. The first field must be one of Slurm's own making, such as an id."""
    return "".join(code + MARK for code in codes)


def long_format(*names: str) -> str:
    """The same for --Format."""
    return ",".join(f"{name}:0{MARK}" for name in names)


def rows(output: str, width: int) -> list[list[str]]:
    """The mark is taken from the listing, which another process may have asked for."""
    if mark := _ANY_MARK.search(output):
        return list(streamed_rows([output], width, mark[0]))
    # Saved evidence may have a line for each row, with bars between the fields.
    found = (line.split("|", width - 1) for line in output.split("\n") if line)
    return [row for row in found if len(row) == width]


def streamed_rows(lines: Iterable[str], width: int, mark: str = MARK) -> Iterator[list[str]]:
    row: list[str] = []
    unfinished = ""
    for line in lines:
        *fields, unfinished = (unfinished + line).split(mark)
        for field in fields:
            row.append(field if row else field.strip())
            if len(row) == width:
                yield row
                row = []


def squeue(fields: Sequence[str], *options: str) -> list[list[str]]:
    return _listed(["squeue", *options, f"--Format={long_format(*fields)}"], len(fields))


def sinfo(fields: Sequence[str], *options: str) -> list[list[str]]:
    return _listed(["sinfo", *options, f"--Format={long_format(*fields)}"], len(fields))


def sacct_options(fields: Sequence[str]) -> list[str]:
    return ["--parsable", f"--delimiter={MARK}", f"--format={','.join(fields)}"]


def sacct(fields: Sequence[str], *options: str) -> list[list[str]]:
    return _listed(["sacct", *options, *sacct_options(fields)], len(fields))


def _listed(command: list[str], width: int) -> list[list[str]]:
    # A user's own settings would hide rows, or write times in another way.
    own = [name for name in os.environ if name.startswith(_SETTINGS)]
    return rows(call([*command, "--noheader"], variables=environment(own)), width)
