"""What the commands that reach hosts print for people."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.wrapping import show
from hpcdeploy.cli import tables
from hpcdeploy.cli.show_plan import PlanPrinter
from hpcdeploy.operations import plan_words
from hpcdeploy.operations.changes import extent
from hpcdeploy.state import words

if TYPE_CHECKING:
    from hpcdeploy.agent.health.result import Result
    from hpcdeploy.operations.changing import ApplyResult
    from hpcdeploy.operations.history import HistoryResult
    from hpcdeploy.operations.plan import PlanResult, ReviewResult
    from hpcdeploy.operations.validate import ValidateResult

_MOST_EDITS = 8
_MARGIN = " " * 6
_ONLY_QUICK = "Not tested under load: `validate --level full` does that."


def plan(result: "ReviewResult", with_diffs: bool = False) -> None:
    if result.markdown:
        print(result.markdown)
        return
    out = PlanPrinter()
    changes = result.changes
    if changes or not result.error:
        said = f"Plan: {extent(changes)}." if changes else "Nothing differs."
        out.line(said, "bold")
    if unread := set(result.unread).difference(result.away):
        out.line(f"Not read, and so not in this plan: {fold(unread)}.", "bold")
    _away(out, result)
    if changes and result.edits:
        out.line(f"Since the last run, the file has {words.listing(result.edits, _MOST_EDITS)}.")
    if changes:
        out.line()
        out.overview(changes)
        out.line()
    if changes and with_diffs:
        out.diffs(changes)
        out.line()
    costs = plan_words.costs(changes, result.consequences)
    out.bullets("This plan", costs + plan_words.overwrites_and_grants(changes), "yellow")
    if changes and not any(change.drains or change.cost == "reboot" for change in changes):
        out.line("No node is drained or rebooted.")
    for what, hosts in result.not_applicable.items():
        resource, _, reason = what.partition(": ")
        out.line(f"Left out on {fold(hosts)}: {words.thing(resource)} ({reason}).")
    if result.saved:
        out.line(f"Saved it as {result.saved}, for `apply --plan`.")
    if changes and not with_diffs:
        out.line("`plan --diff` shows each change in full.", "dim")


def _away(out: PlanPrinter, result: "PlanResult") -> None:
    if later := set(result.away).intersection(result.unread):
        out.line(f"Away, and left for later: {fold(later)}.")
    if faulty := set(result.away) - later:
        out.line(f"Away, with a known fault: {fold(faulty)}.")


def apply(result: "ApplyResult") -> None:
    out = PlanPrinter()
    done = [change for change in result.changes if change.status == "done"]
    left = [change for change in result.changes if change.status != "done"]
    if done or not result.error:
        out.line(f"Made {extent(done)}." if done else "Nothing changed.")
        if left:
            out.line(f"Not made: {extent(left)}.")
            out.overview(left)
        if result.caught_up:
            out.line(f"Caught up: {fold(result.caught_up)}.")
        _away(out, result)
    if result.checks and not result.error:
        tables.print_checks(result.checks if left else list(map(_after_apply, result.checks)))
        out.line(_ONLY_QUICK, "dim")
    elif not result.error:
        out.line("No checks were run.")


def _after_apply(check: "Result") -> "Result":
    """The hosts have all that `apply` can give them, so it is no remedy."""
    instead = "`apply` did not mend it, so look at the host itself."
    return replace(check, remedy=check.remedy and check.remedy.replace("Run `apply`.", instead))


def history(result: "HistoryResult") -> None:
    from hpcdeploy.operations.history import describe

    if result.file is not None:
        print(result.file.removesuffix("\n"))
    elif result.diff is not None:
        print(result.diff or "The file was the same.")
    elif not result.error:
        for entry in result.entries:
            # In a pipe each entry is one line, so that grep works.
            show(describe(entry, f"\n{_MARGIN}" if sys.stdout.isatty() else " "), _MARGIN)
        if not result.entries:
            print("No run has changed this cluster yet.")


def validate(result: "ValidateResult", with_passed: bool = False, is_quick: bool = False) -> None:
    if result.checks or not result.error:
        tables.print_checks(result.checks, with_passed)
    if is_quick and any(check.status == "pass" for check in result.checks):
        print(_ONLY_QUICK)
    if result.away:
        show(f"Away, so their known faults are only warnings: {fold(result.away)}.")
    if result.drained is not None:
        print(f"Drained {fold(result.drained) or 'no node'}.")
