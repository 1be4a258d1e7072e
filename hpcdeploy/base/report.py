"""What a command has to say when it ends: text for people, or one JSON document."""

from __future__ import annotations

import io
import json
import os
import sys
from typing import Any

from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.wrapping import for_stream

FORMAT = 1


class Report(Outcome):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json
        self.fields: dict[str, Any] = {}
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

    def print(self, text: str) -> None:
        if not self.as_json:
            print(text, flush=True)

    def end_with(self, exit_code: int) -> None:
        """Passes on another program's, in place of one of ours."""
        self._passed_on = exit_code

    def print_problems(self) -> None:
        for problem in self.problems[self._printed :] if not self.as_json else ():
            # On a terminal, only the start of a problem is at the margin.
            text = str(problem).replace("\n", "\n  " if sys.stderr.isatty() else "\n")
            print(for_stream(text, sys.stderr), file=sys.stderr, flush=True)
        self._printed = len(self.problems)

    def finish(self) -> int:
        sys.stdout.flush()
        self.print_problems()
        if self.as_json:
            problems = [problem._asdict() for problem in self.problems]
            document = {"format": FORMAT, "ok": self.ok, "problems": problems, **self.fields}
            try:
                print(json.dumps(document, indent=2), flush=True)
            except BrokenPipeError:
                # A reader such as `head` has seen enough. Python would flush again as it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return self._passed_on or self.exit_code
