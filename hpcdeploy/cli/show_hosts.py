"""What the commands that reach hosts print for people."""

from typing import TYPE_CHECKING

from hpcdeploy.base.hostlist import fold
from hpcdeploy.cli import tables
from hpcdeploy.operations.changes import extent

if TYPE_CHECKING:
    from hpcdeploy.operations.changing import ApplyResult
    from hpcdeploy.operations.history import HistoryResult
    from hpcdeploy.operations.plan import ReviewResult
    from hpcdeploy.operations.validate import ValidateResult


def plan(result: "ReviewResult") -> None:
    if result.markdown:
        print(result.markdown)
        return
    tables.print_changes(result.changes)
    shown = {change.consequence for change in result.changes}
    for consequence in result.consequences:
        if consequence not in shown:
            print(f"The plan {consequence}.")
    for what, hosts in result.not_applicable.items():
        print(f"Not applicable on {fold(hosts)}: {what}.")
    if not result.error:
        said = f"{extent(result.changes)} to make" if result.changes else "Nothing differs"
        print(f"{said} on the hosts that could be read." if result.unread else f"{said}.")
    if result.saved:
        print(f"Saved it as {result.saved}, for `apply --plan`.")


def apply(result: "ApplyResult") -> None:
    done = [change for change in result.changes if change.status == "done"]
    left = [change for change in result.changes if change.status != "done"]
    if done or not result.error:
        said = f"Made {extent(done)}." if done else "Nothing changed."
        print(f"{said} Not made: {extent(left)}." if left else said)
    if result.checks and not result.error:
        tables.print_checks(result.checks)


def history(result: "HistoryResult") -> None:
    from hpcdeploy.operations.history import describe

    if result.file is not None:
        print(result.file.removesuffix("\n"))
    elif result.diff is not None:
        print(result.diff or "The file was the same.")
    elif not result.error:
        print("\n".join(map(describe, result.entries)) or "No run has changed this cluster yet.")


def validate(result: "ValidateResult") -> None:
    if result.checks or not result.error:
        tables.print_checks(result.checks)
    if result.drained is not None:
        print(f"Drained {fold(result.drained) or 'no node'}.")
