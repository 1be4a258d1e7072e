"""What a command has to say when it ends: text for people, or one JSON document."""

from __future__ import annotations

import contextlib
import io
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from hpcdeploy.agent.problems import Failure, Problem

FORMAT = 1


class Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.fields: dict[str, Any] = {}
        self.problems: list[Problem] = []
        self.exit_code = 0
        self._seen: set[Problem] = set()
        self._printed = 0
        self._passed_on: int | None = None

    @classmethod
    def of(cls, arguments: list[str]) -> Report:
        """It looks for --json itself, so that even a mistake in the arguments gives a JSON
        document.
        """
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return cls(
            "--json" in (arguments[: arguments.index("--")] if "--" in arguments else arguments)
        )

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Turns every failure into problems and an exit code."""
        try:
            yield
        except Failure as failure:
            self.add(failure.problems)
            self.fail(failure.exit_code)
        except KeyboardInterrupt:
            self.add([Problem("interrupted", "Interrupted.", "Run the command again to finish.")])
            self.fail(130)
        except OSError as error:
            message = f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
            self.add(
                [Problem("os", message, "Check the path, its permissions and the free space.")]
            )
        sys.stdout.flush()

    @property
    def ok(self) -> bool:
        return self.exit_code in (0, 3)

    def print(self, text: str) -> None:
        if not self.as_json:
            print(text, flush=True)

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
        self.exit_code = min(self.exit_code, exit_code, key=[130, 2, 1, 3, 0].index)

    def end_with(self, exit_code: int) -> None:
        """Passes on another program's, in place of one of ours."""
        self._passed_on = exit_code

    def print_problems(self) -> None:
        for problem in self.problems[self._printed :] if not self.as_json else ():
            print(problem, file=sys.stderr, flush=True)
        self._printed = len(self.problems)

    def finish(self) -> int:
        self.print_problems()
        if self.as_json:
            problems = [problem._asdict() for problem in self.problems]
            document = {"format": FORMAT, "ok": self.ok, "problems": problems, **self.fields}
            print(json.dumps(document, indent=2))
        return self._passed_on or self.exit_code
