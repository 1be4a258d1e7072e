"""Runs an operation for someone at a terminal, or for a script that reads its JSON."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import typer
from pydantic_core import to_jsonable_python

from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.report import Report
from hpcdeploy.operations.listener import Listener

if TYPE_CHECKING:
    from rich.status import Status

    from hpcdeploy.operations.changes import Change

Request = TypeVar("Request")
Result = TypeVar("Result", bound=Outcome)


def run(
    context: typer.Context,
    operation: Callable[[Request, Listener], Result],
    request: Request,
    show: Callable[[Result], None],
) -> None:
    """`show` prints for people. It also gets the result of an operation that ended early."""
    report: Report = context.obj
    with Terminal(report) as listener:
        result = operation(request, listener)
    report.add(result.problems)
    report.fail(result.exit_code)
    if report.as_json:
        own = (field.name for field in dataclasses.fields(result) if field.init)
        report.fields |= {name: to_jsonable_python(getattr(result, name)) for name in own}
    else:
        show(result)


class Terminal(Listener):
    """On a terminal, what is going on is one live line, and questions can be asked."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report
        self._live: Status | None = None

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._stop_live()

    def doing(self, line: str) -> None:
        if not sys.stderr.isatty():
            super().doing(line)
            return
        from rich.console import Console
        from rich.text import Text

        if not self._live:
            self._live = Console(stderr=True, soft_wrap=True).status("")
            self._live.start()
        self._live.update(Text(line, no_wrap=True, overflow="ellipsis"))

    def warn(self, problems: Sequence[Problem]) -> None:
        self._report.add(problems)
        self._report.print_problems()

    def confirm(self, what: str, changes: Sequence["Change"] = ()) -> None:
        from hpcdeploy.cli.tables import print_changes

        self._stop_live()
        super().doing("")
        print_changes(changes, stderr=True)
        if not sys.stdin.isatty():
            message = f"{what}, and there is no terminal to ask at."
            raise BadInput(Problem("confirm", message, "Pass --yes."))
        spared = " Jobs are waited for, users are locked and their files stay." if changes else ""
        if not typer.confirm(f"{what}.{spared} Go on?", err=True):
            remedy = "Use --limit to leave hosts out."
            raise Failure(Problem("declined", "Nothing was changed.", remedy))

    def _stop_live(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None
