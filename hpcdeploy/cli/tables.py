"""Plans and check results as people read them."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.schedulers.interface import job_list
from hpcdeploy.base.hostlist import fold
from hpcdeploy.operations.changes import Change

_MARKS = {"create": ("+", "green"), "update": ("~", "yellow"), "remove": ("-", "red")}
_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_DIFF_LINES = 40


def print_changes(changes: Sequence[Change], stderr: bool = False) -> None:
    console = Console(highlight=False, soft_wrap=True, stderr=stderr)
    for change in changes:
        mark, style = _MARKS[change.action]
        notes = [f"{change.cost} {fold(change.drains)}".strip()] * (change.cost != "live")
        notes += [f"would disturb {job_list(change.jobs)}"] * bool(change.jobs)
        cost = f" ({'; '.join(notes)})" * bool(notes)
        console.print(
            Text.assemble(
                (f"{mark} {change.resource}", style), f" on {fold(change.hosts)}", (cost, "bold")
            )
        )
        if change.consequence:
            console.print(Text(f"  ! This {change.consequence}.", "bold red"))
        lines = change.diff.splitlines()
        if len(lines) > _DIFF_LINES:
            lines[_DIFF_LINES:] = [
                f"... and {len(lines) - _DIFF_LINES} more lines, which --json shows"
            ]
        for line in lines:
            console.print(Text(f"    {line}", {"+": "green", "-": "red"}.get(line[:1], "dim")))


def print_checks(results: Sequence[Result]) -> None:
    console = Console(highlight=False)
    table = Table("", "Check", "Hosts", "Finding", box=None, pad_edge=False)
    table.columns[1].no_wrap = True
    table.columns[2].overflow = table.columns[3].overflow = "fold"
    for result in results:
        finding = Text(" ".join(filter(None, (result.message, result.remedy))))
        table.add_row(
            Text(result.status.upper(), _STYLES[result.status]),
            result.id,
            Text(fold(result.hosts)),
            finding,
        )
    if console.is_terminal:
        console.print(table)
    else:
        # One line for each finding, so that grep works.
        console.width = 100_000
        with console.capture() as captured:
            console.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    counts = Counter(result.status for result in results)
    print(
        f"Checks: {counts['pass']} passed, {counts['fail']} failed, {counts['warn']} warned, "
        f"{counts['skip']} skipped."
    )
