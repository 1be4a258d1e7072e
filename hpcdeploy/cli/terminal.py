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
from hpcdeploy.operations.listener import Listener, stated

if TYPE_CHECKING:
    from rich.progress import Progress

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
        self._live: Progress | None = None

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._stop_live()

    def say(self, line: str) -> None:
        super().say(line)
        self.doing(self._doing)

    def doing(self, line: str) -> None:
        if not sys.stderr.isatty():
            super().doing(line)
            return
        # The live line takes the place of the lines that break a silence.
        super().doing("")
        self._live = self._live or _live_line()
        self._live.update(self._live.task_ids[0], description=" ".join(line.split()))

    def warn(self, problems: Sequence[Problem]) -> None:
        self._report.add(problems)
        self._report.print_problems()

    def confirm(self, what: str, changes: Sequence["Change"] = ()) -> None:
        from hpcdeploy.cli.show_plan import PlanPrinter
        from hpcdeploy.operations import plan_words

        self._stop_live()
        super().doing("")
        out = PlanPrinter(stderr=True)
        out.overview(changes)
        if changes:
            out.line()
        others = plan_words.overwrites_and_grants(changes)
        if not sys.stdin.isatty():
            out.bullets("On the way, this plan", others)
            remedy = "There is no terminal to ask at. Pass --yes to agree."
            raise BadInput(Problem("confirm", stated(what), remedy))
        out.line(stated(what), "yellow")
        out.bullets("It also", others)
        if any(change.drains for change in changes):
            out.line("A node is changed only once its jobs have ended.")
        if any(c.action == "remove" and c.resource.startswith("user:") for c in changes):
            out.line("A removed user is disabled, and their files stay.")
        if not typer.confirm("Go on?", err=True):
            remedy = (
                "`plan --diff` shows each change in full." if changes else "No host was touched."
            )
            raise Failure(Problem("declined", "Nothing was changed.", remedy))

    def _stop_live(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


def _live_line() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    one_line = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    live = Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=one_line),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        expand=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    )
    live.add_task("", total=None)
    live.start()
    return live
