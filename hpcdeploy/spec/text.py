"""Reads the text files that people hand in."""

from pathlib import Path
from typing import Literal, NamedTuple

from hpcdeploy.base.problems import BadInput, Problem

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


def read_text(path: Path, if_unreadable: str = "Check the path.") -> str:
    def refuse(line: int | None, code: str, message: str, remedy: str) -> BadInput:
        return BadInput(Place(str(path), line).problem(code, message, remedy))

    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise refuse(None, "unreadable", f"{error.strerror}.", if_unreadable) from None
    if len(raw) > MAX_BYTES:
        message = f"The file is larger than {MAX_BYTES // 2**20} MiB."
        raise refuse(
            1, "limit", message, "Check that it is the right file, and name hosts by range."
        )
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise refuse(line, "encoding", "The file is not UTF-8 text.", "Save it as UTF-8.") from None
