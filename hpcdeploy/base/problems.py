"""How everything that goes wrong is told: what, where, and what to do next."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple


class Problem(NamedTuple):
    code: str
    message: str
    remedy: str
    severity: Literal["error", "warning"] = "error"
    file: str | None = None
    line: int | None = None
    path: str | None = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        lead = [
            part
            for part in (place, "warning" if self.severity == "warning" else None, self.path)
            if part
        ]
        separator = "\n" if "\n" in self.message else " "
        return ": ".join([*lead, f"{self.message}{separator}{self.remedy}"])


def has_errors(problems: Iterable[Problem]) -> bool:
    return any(problem.severity == "error" for problem in problems)


class Failure(Exception):
    """The input was good, and the work could not be done."""

    exit_code = 1

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class BadInput(Failure):
    """The input has to change. No host was touched."""

    exit_code = 2


def newer_format(what: str, found: object, file: str) -> BadInput:
    message = f"{what} has format {found}, and this hpcdeploy reads format 1."
    return BadInput(Problem("newer-format", message, "Upgrade hpcdeploy.", file=file))
