"""How a command went: its problems and its exit code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hpcdeploy.base import effects
from hpcdeploy.base.problems import Failure, Problem

# The first that applies is the command's.
_EXIT_CODES = [130, 2, 1, 3, 0]


@dataclass
class Outcome:
    problems: list[Problem] = field(default_factory=list, init=False)
    exit_code: int = field(default=0, init=False)
    # What ended the command early.
    error: BaseException | None = field(default=None, init=False, repr=False)
    _seen: set[Problem] = field(default_factory=set, init=False, repr=False)
    _earlier_changes: int = field(default_factory=effects.count, init=False, repr=False)

    @property
    def ok(self) -> bool:
        return self.exit_code in (0, 3)

    def __bool__(self) -> bool:
        return self.ok

    def add(self, problems: Iterable[Problem]) -> None:
        """An error makes the exit code at least 1."""
        for problem in problems:
            if problem not in self._seen:
                self._seen.add(problem)
                self.problems.append(problem)
            if problem.severity == "error":
                self.fail(1)

    def warn(self, problems: Iterable[Problem]) -> None:
        self.add(problem._replace(severity="warning") for problem in problems)

    def fail(self, exit_code: int) -> None:
        """2 promises that nothing has changed. After a change it becomes 1."""
        self.exit_code = min(self.exit_code, exit_code, key=_EXIT_CODES.index)
        if self.exit_code == 2 and not effects.take_back(self._earlier_changes):
            self.exit_code = 1

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Turns every failure into problems and an exit code."""
        try:
            yield
        except Failure as failure:
            self.error = failure
            self.add(failure.problems)
            self.fail(failure.exit_code)
            if self.exit_code != failure.exit_code == 2:
                self.error = Failure(*failure.problems)
        except KeyboardInterrupt as interrupt:
            self.error = interrupt
            self.add([Problem("interrupted", "Interrupted.", "Run the command again to finish.")])
            self.fail(130)
        except OSError as error:
            self.error = error
            message = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}."
            remedy = "Check the path, its permissions and the free space."
            self.add([Problem("os", message, remedy)])
