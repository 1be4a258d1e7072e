"""What the commands for a cluster in service print for people."""

import csv
import dataclasses
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpcdeploy.agent.schedulers.interface import job_list
from hpcdeploy.base.hostlist import brief, fold
from hpcdeploy.base.wrapping import show
from hpcdeploy.operations.changes import count

if TYPE_CHECKING:
    from hpcdeploy.operations.nodes import DrainResult, NodeHistoryResult, ResumeResult
    from hpcdeploy.operations.run import RunResult
    from hpcdeploy.operations.servicing import ServiceResult
    from hpcdeploy.operations.status import NodeStatus, StatusResult
    from hpcdeploy.operations.usage import UsageResult
    from hpcdeploy.operations.windows import Maintenance

_STATES = ("idle", "busy", "draining", "drained", "down", "unreachable")
# For each state, so that a large cluster fits one screen.
_MOST_REASONS = 3
_MARGIN = " " * 19


def _plain(text: str) -> str:
    """A host may say anything, and the terminal is not to act on it."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else " " for letter in text)


def _minute(time: str) -> str:
    return re.sub(r"T(\d\d:\d\d):\d\dZ$", r" \1 UTC", time)


def _reasons(nodes: list["NodeStatus"]) -> Iterator[str]:
    alike: dict[str, list[NodeStatus]] = {}
    for node in nodes:
        alike.setdefault(node.reason or "", []).append(node)
    ordered = sorted(alike.items(), key=lambda item: -len(item[1]))
    for reason, own in ordered[:_MOST_REASONS]:
        since = min(filter(None, (node.since for node in own)), default=None)
        line = brief(node.host for node in own)
        yield (
            line
            + (f": {reason}" if reason else "")
            + (f" (since {_minute(since)})" if since else "")
        )
    if rest := [node.host for _, own in ordered[_MOST_REASONS:] for node in own]:
        yield f"{brief(rest)}: other reasons, which --json shows"


def _faults(result: "StatusResult") -> Iterator[tuple[str, str]]:
    """Those that a node's reason does not show."""
    alike: dict[str, list[str]] = {}
    for node in result.nodes:
        for fault in node.faults:
            if fault.incident:
                alike.setdefault(f"{fault.check}, as one incident", []).append(node.host)
            elif not (node.reason or "").startswith(fault.check):
                alike.setdefault(fault.check, []).append(node.host)
    lines = [f"{brief(hosts)}: {what}" for what, hosts in alike.items()]
    if len(lines) > 2 * _MOST_REASONS:
        lines[2 * _MOST_REASONS :] = ["more, which --json shows"]
    for index, line in enumerate(lines):
        yield "" if index else "Faults", line


def _healing(result: "StatusResult") -> Iterator[tuple[str, str]]:
    if not (healing := result.healing):
        return
    state: str = healing.state
    if (brake := result.brake) and brake.on:
        state += (
            f"; the brake is on: with {count(brake.max_out, 'node')} out (`healing.max_out`), "
            "no more are drained for being slow"
        )
    yield "Healing", state
    if brake and brake.held:
        yield "", f"still in service with a fault: {brief({one.host for one in brake.held})}"
    if untested := healing.not_load_tested:
        yield "", f"no load test on {brief(untested)}: {next(iter(untested.values()))}"


def _span(window: "Maintenance") -> str:
    """In UTC."""
    start = window.start[:16].replace("T", " ")
    end = window.end[:16].replace("T", " ").removeprefix(start[:11])
    return f"{start} to {end} UTC"


def _absences(result: "StatusResult") -> Iterator[tuple[str, str]]:
    if result.away:
        yield "Away", f"{brief(result.away)}: known to be out"
    if result.behind:
        yield "Behind", f"{brief(result.behind)}: missed a change; `apply` catches up"
    for index, window in enumerate(result.windows[:_MOST_REASONS]):
        yield (
            "" if index else "Maintenance",
            f"{brief(window.hosts)}, {_span(window)}: {window.reason}",
        )
    if len(result.windows) > _MOST_REASONS:
        yield "", "more, which --json shows"


def _summary(result: "StatusResult") -> Iterator[tuple[str, str]]:
    if (gpus := result.gpus) and gpus.total:
        yield "GPUs", f"{gpus.used} used, {gpus.free} free, {gpus.total} in all"
    if queue := result.queue:
        closed = "".join(
            f"; the partition {name} is closed ({state.upper()})"
            for name, state in queue.closed.items()
        )
        yield "Queue", f"{queue.running} running, {queue.waiting} waiting{closed}"
    if idle := sorted(result.idle_gpus, key=lambda one: -one.gpus):
        jobs = ", ".join(f"{one.job} ({one.user})" for one in idle[:3]) + ", ..." * (len(idle) > 3)
        yield "Unused", f"{count(sum(one.gpus for one in idle), 'GPU')}, given to job {jobs}"
    yield from _absences(result)
    yield from _faults(result)
    yield from _healing(result)
    if result.repeat_offenders:
        yield "Offenders", f"{brief(result.repeat_offenders)} failed again and again"
    if drift := result.drift:
        parts = (
            [f"{count(drift.changes, 'change')} on {brief(drift.hosts)}"] if drift.changes else []
        )
        parts += [f"not known on {brief(drift.unknown)}"] if drift.unknown else []
        yield "Drift", "; ".join([*parts, "see `plan`"]) if parts else "none"
    if last := result.last_checks:
        failed = f"{', '.join(last.failed)} failed" if last.failed else "none failed"
        yield "Checks", f"{last.passed} passed; {failed} ({last.level}, {_minute(last.time)})"


def status(result: "StatusResult") -> None:
    for state in _STATES:
        own = [node for node in result.nodes if node.state == state]
        for index, line in enumerate(_reasons(own)):
            head = "" if index else f"{state:11} {len(own):5}"
            show(_plain(f"{head:17}  {line}"), _MARGIN)
    for label, text in _summary(result):
        show(_plain(f"{label:17}  {text}"), _MARGIN)


def run(result: "RunResult") -> None:
    for output in result.outputs:
        ending = {0: "", None: ", did not end"}.get(output.exit_code, f", exit {output.exit_code}")
        print(f"=== {fold(output.hosts)} ({len(output.hosts)}{ending})")
        if output.output:
            print(_plain(output.output.removesuffix("\n")))


def drain(result: "DrainResult") -> None:
    if result.drained:
        going = f" Still running there: {job_list(result.jobs)}." if result.jobs else ""
        show(f"Drained {fold(result.drained)}.{going}")
    if window := result.window:
        show(f"Reserved {fold(window.hosts)} for maintenance, {_span(window)}.")
        if result.jobs:
            show(f"Running there now, and not ended by the window: {job_list(result.jobs)}.")
    for window in result.cancelled:
        show(f"Cancelled the window of {fold(window.hosts)}, {_span(window)}.")


def resume(result: "ResumeResult") -> None:
    from hpcdeploy.cli.tables import print_checks

    if result.checks:
        print_checks(result.checks)
    if result.resumed:
        show(f"Resumed {fold(result.resumed)}.")
    elif result.ok:
        print("None of those nodes is out of service.")


def service(result: "ServiceResult") -> None:
    if result.updated:
        print(f"Updated {fold(result.updated)}.")
    if result.rebooted:
        print(f"Rebooted {fold(result.rebooted)}.")
    if result.ok and not result.updated and not result.rebooted:
        print("Nothing was left to do.")


def history(result: "NodeHistoryResult") -> None:
    width = max((len(event.host) for event in result.events), default=0)
    for event in result.events:
        is_named = not event.check or event.message.startswith(event.check)
        said = event.message if is_named else f"{event.check}: {event.message}"
        show(_plain(f"{event.time}  {event.host:{width}}  {event.event:8}  {said} [{event.by}]"))
    if result.ok and not result.events:
        print("No event is recorded for those nodes.")


def usage(result: "UsageResult") -> None:
    if not result.ok:
        return
    rows = result.usage
    has_idle = any(row.idle_gpu_hours is not None for row in rows)
    has_gpus = any(row.gpu_hours for row in rows)
    hours = [row.gpu_hours if has_gpus else row.cpu_hours for row in rows]
    width = max(len(name) for name in (str(result.by), *(row.name for row in rows)))
    idle_head = f"{'Idle':>11}" if has_idle else ""
    print(
        f"{str(result.by).title():{width}} {'Jobs':>8} {'CPU hours':>12} "
        f"{'GPU hours':>11}{idle_head}"
    )
    for row, amount in zip(rows, hours, strict=True):
        idle = "" if row.idle_gpu_hours is None else f"{row.idle_gpu_hours:,.1f}"
        bar = "#" * round(30 * amount / (max(hours) or 1))
        figures = f"{row.jobs:8,} {row.cpu_hours:12,.1f} {row.gpu_hours:11,.1f}"
        print(_plain(f"{row.name:{width}} {figures}{idle:>{len(idle_head)}}  {bar}".rstrip()))
    print(f"From {result.since} to {result.until}." if result.until else f"Since {result.since}.")


def usage_as_csv(result: "UsageResult") -> None:
    if result.ok:
        table = csv.writer(sys.stdout, lineterminator="\n")
        columns = [result.by, "jobs", "gpu_hours", "cpu_hours", "idle_gpu_hours"]
        table.writerow(columns)
        table.writerows(dataclasses.astuple(row)[: len(columns)] for row in result.usage)
