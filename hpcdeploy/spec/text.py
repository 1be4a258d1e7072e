"""Reads the text files that people hand in."""

from pathlib import Path
from typing import Literal, NamedTuple

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.text import decode

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32


class Place(NamedTuple):
    file: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def problem(
        self, code: str, message: str, remedy: str, severity: Literal["error", "warning"] = "error"
    ) -> Problem:
        return Problem(code, message, remedy, severity, self.file, self.line)


def read_text(path: Path, if_unreadable: str = "Check the path.", limit: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as stream:
            raw = stream.read(limit + 1)
    except OSError as error:
        problem = Place(str(path)).problem("unreadable", f"{error.strerror}.", if_unreadable)
        raise BadInput(problem) from None
    if len(raw) > limit:
        message = f"The file is larger than {limit // 2**20} MiB."
        remedy = "Check that it is the right file."
        raise BadInput(Place(str(path), 1).problem("limit", message, remedy))
    return decode(raw)
