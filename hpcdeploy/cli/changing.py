"""What the commands that change hosts have in common: lock, plan, ask, record, roll out and report."""

import contextlib
import math
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

import typer

from hpcdeploy.agent.hostlist import fold, natural
from hpcdeploy.agent.problems import BadInput, Failure, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.cli import tables
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.selection import duration
from hpcdeploy.cli.tables import count
from hpcdeploy.deploy import hindsight, history, identity
from hpcdeploy.deploy.changes import Change, Plan, by_change, consequences, planned, to_confirm
from hpcdeploy.deploy.lock import locked
from hpcdeploy.deploy.plan import make_plan
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.parts import Part

Changes = dict[Change, list[str]]


@dataclass(frozen=True)
class Flags:
    yes: bool = False
    validate: bool = True
    batch: int | None = None
    wait: str | None = None
    may_ask: bool = True


def fields() -> dict[str, Any]:
    return {"changes": [], "consequences": [], "unreachable": [], "checks": [], "entry": None}


def look(
    report: Report,
    cluster: Cluster,
    parts: Sequence[Part],
    hosts: list[Host],
    adopt: Collection[str],
    state: Snapshot | None = None,
) -> Plan:
    """`state` is that of today's file, if the parts come from there."""
    with Progress() as progress:
        progress.doing(f"Reading {count(len(hosts), 'host')}")
        made = make_plan(cluster, parts, hosts, adopt)
        if not made.refusals or all(problem.code == "adopt" for problem in made.refusals):
            hindsight.review(cluster, made, state)
    report.fields["unreachable"] = list(made.unreachable)
    report.fields["consequences"] = consequences(made)
    report.add(made.problems)
    return made


def record(
    report: Report, changes: Iterable[tuple[str, Change]], status: str | None = None
) -> Changes:
    folded = by_change(changes)
    rows = [
        {"hosts": hosts, **asdict(change), "status": change.status or status}
        | {"drains": sorted(change.drains, key=natural), "jobs": sorted(change.jobs, key=natural)}
        for change, hosts in folded.items()
    ]
    report.fields["changes"] = [
        {key: value for key, value in row.items() if key != "status" or value} for row in rows
    ]
    return folded


def extent(changes: Changes) -> str:
    return (
        f"{count(len(changes), 'change')} on "
        f"{fold({host for hosts in changes.values() for host in hosts})}"
    )


class Run(contextlib.ExitStack):
    """Holds the cluster's lock."""

    def __init__(self, report: Report, cluster: Cluster, command: str, flags: Flags) -> None:
        super().__init__()
        self._report, self._cluster, self._command, self.flags = report, cluster, command, flags
        self._wait = duration("--wait", flags.wait, math.inf)

    def __enter__(self) -> Self:
        problems: list[Problem] = []
        self.lock = self.enter_context(
            locked(self._cluster, self._command, history.pattern(self._cluster), problems)
        )
        self._report.add(problems)
        return self

    def make(
        self,
        cluster: Cluster,
        parts: Sequence[Part],
        hosts: list[Host],
        state: Snapshot | None,
        adopt: Collection[str] = (),
        restores: int | None = None,
    ) -> None:
        report = self._report
        made = look(report, cluster, parts, hosts, adopt, None if restores else state)
        changes = record(report, planned(made), "blocked")
        if made.refusals:
            raise BadInput(*made.refusals)
        if self.lock:
            if not self.flags.yes:
                _confirm(made, self.flags.may_ask)
            limit = fold(host.name for host in hosts) if len(hosts) < len(cluster.hosts) else None
            recorder = history.Recorder(self._cluster, self.lock, self._command, limit, restores)
            if changes:
                changes = self._carry_out(cluster, made, changes, recorder, state)
            else:
                recorder.begin(state, ())
            report.fields["entry"] = recorder.entry and recorder.entry.id
            recorder.end(_ending(changes, _missed(made, hosts)), _missed(made, hosts))
        done = {change: hosts for change, hosts in changes.items() if change.status == "done"}
        left = {change: hosts for change, hosts in changes.items() if change.status != "done"}
        said = f"Made {extent(done)}." if done else "Nothing changed."
        report.print(said + (f" Not made: {extent(left)}." if left else ""))
        if left:
            report.fail(1)

    def _carry_out(
        self,
        cluster: Cluster,
        made: Plan,
        changes: Changes,
        recorder: history.Recorder,
        state: Snapshot | None,
    ) -> Changes:
        from hpcdeploy.deploy import supplies
        from hpcdeploy.deploy.rollout import Pace, roll_out

        assert self.lock
        report = self._report
        with Progress() as progress:
            progress.say(f"Applying {extent(changes)}")
            if cluster.connection == "lab":
                from hpcdeploy.lab.repository import stock

                stock(cluster, (item.part for item in made.pending), progress.say)
            report.add(supplies.fetch(cluster, made, progress, stored=self._command == "rollback"))
            recorder.begin(state, (change.resource for change in changes))
            report.fields["entry"] = recorder.entry and recorder.entry.id
            if recorder.entry and made.new_cluster_id:
                recorder.store(identity.id_file(cluster), f"{made.new_cluster_id}\n".encode())
            pace, check = (
                Pace(self.flags.batch, self._wait),
                partial(self._failures, cluster, progress),
            )
            outcome = roll_out(cluster, made, self.lock, pace, check, progress)
        changes = record(report, outcome.changes)
        report.fields["unreachable"] += outcome.unreachable
        report.add(outcome.problems)
        if outcome.cut_short:
            if isinstance(outcome.cut_short, Failure):
                with contextlib.suppress(Failure):
                    recorder.end(
                        "held" if outcome.cut_short.problems[0].code == "jobs-running" else "failed"
                    )
            raise outcome.cut_short
        return changes

    def _failures(
        self, cluster: Cluster, progress: Progress, names: Sequence[str]
    ) -> list[tuple[Sequence[str], str]]:
        if not self.flags.validate:
            return []
        from hpcdeploy.cli.validate import quick_results

        progress.say(f"Checking {fold(names)}")
        failed = [
            r for r in quick_results(cluster, cluster.select(names), progress) if r.status == "fail"
        ]
        self._report.fields["checks"] = [asdict(result) for result in failed]
        return [
            (result.hosts, f"{result.id}: {result.message} {result.remedy or ''}".strip())
            for result in failed
        ]

    def validate(self, cluster: Cluster, hosts: list[Host]) -> None:
        if self.flags.validate:
            from hpcdeploy.cli.validate import run_and_report

            run_and_report(self._report, cluster, hosts)


def _missed(made: Plan, hosts: Sequence[Host]) -> set[str]:
    return made.excluded & {host.name for host in hosts}


def _ending(changes: Changes, missed: Collection[str]) -> history.Ending:
    statuses = {change.status for change in changes}
    if "failed" in statuses:
        return "failed"
    if "blocked" in statuses:
        return "held"
    return "partial" if missed else "done"


def _confirm(made: Plan, may_ask: bool) -> None:
    if not (deeds := to_confirm(made)):
        return
    costly = {
        change: hosts
        for change, hosts in by_change(planned(made)).items()
        if change.action == "remove"
        or change.drains
        or change.cost == "reboot"
        or change.consequence
    }
    tables.print_changes(costly, stderr=True)
    what = f"The plan {' and '.join(deeds)}"
    if not may_ask:
        raise BadInput(Problem("confirm", f"{what}.", "Pass yes=True."))
    if not sys.stdin.isatty():
        raise BadInput(
            Problem("confirm", f"{what}, and there is no terminal to ask at.", "Pass --yes.")
        )
    if not typer.confirm(
        f"{what}. Jobs are waited for, users are locked and their files stay. Go on?", err=True
    ):
        raise Failure(
            Problem("declined", "Nothing was changed.", "Use --limit to leave hosts out.")
        )
