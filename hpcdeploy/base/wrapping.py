"""Breaks text for people into lines."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from typing import IO

WIDTH = 80
_NARROWEST = 40
_WIDEST = 100
_GLUE = "\N{NO-BREAK SPACE}"


def width_of(stream: IO[str]) -> int:
    return min(shutil.get_terminal_size().columns, _WIDEST) if stream.isatty() else WIDTH


def wrapped(text: str, width: int = WIDTH, first: str = "", rest: str | None = None) -> str:
    """A command in backticks and a path stay whole, so that they can be copied.

    Without `rest`, a line goes on a little to the right of where it began.
    """
    lines = []
    for index, line in enumerate(text.splitlines() or [""]):
        start = "" if index else first
        margin = line[: len(line) - len(line.lstrip())]
        glued = re.sub("`[^`]*`", lambda found: found[0].replace(" ", _GLUE), line)
        lines += textwrap.wrap(
            glued,
            max(width, _NARROWEST),
            initial_indent=start,
            subsequent_indent=f"{margin}  " if rest is None else rest,
            break_long_words=False,
            break_on_hyphens=False,
        ) or [start.rstrip()]
    return "\n".join(lines).replace(_GLUE, " ")


def for_stream(text: str, stream: IO[str], rest: str | None = None) -> str:
    """In a pipe a line stays whole, so that grep finds all of it."""
    return wrapped(text, width_of(stream), rest=rest) if stream.isatty() else text


def show(text: str, rest: str | None = None) -> None:
    print(for_stream(text, sys.stdout, rest))


def bulleted(head: str, items: list[str]) -> str:
    return "\n".join([f"{head}:", *(f"  - {item}" for item in items)])
