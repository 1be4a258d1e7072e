"""What a command has to say when it ends: text for people, or one JSON document."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from hpcdeploy.problems import Problem

FORMAT = 1


class Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.fields: dict[str, Any] = {}
        self.problems: list[Problem] = []
        self.exit_code = 0
        self._seen: set[Problem] = set()
        self._printed = 0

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

    def print_problems(self) -> None:
        for problem in self.problems[self._printed :] if not self.as_json else ():
            print(problem, file=sys.stderr, flush=True)
        self._printed = len(self.problems)

    def finish(self) -> int:
        self.print_problems()
        if self.as_json:
            problems = [problem._asdict() for problem in self.problems]
            document = {"format": FORMAT, "ok": self.exit_code in (0, 3), "problems": problems, **self.fields}
            print(json.dumps(document, indent=2))
        return self.exit_code
