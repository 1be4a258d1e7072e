"""plan and apply."""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import typer

from hpcdeploy import hostlist
from hpcdeploy.cli import tables
from hpcdeploy.cli.describe import load
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.report import Report
from hpcdeploy.cli.selection import choices, selected_hosts
from hpcdeploy.cli.tables import count
from hpcdeploy.cli.validate import run_and_report
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import support
from hpcdeploy.deploy.changes import Change, Plan, by_change, planned
from hpcdeploy.deploy.plan import make_plan
from hpcdeploy.envs import locks
from hpcdeploy.problems import BadInput, Failure, Problem
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.models import SECTIONS


def plan(report: Report, file: Path, lab: bool, limit: str | None, adopt: list[str], exit_code: bool) -> None:
    report.fields |= {"changes": [], "unreachable": []}
    cluster = load(report, file, lab)
    made = _plan(report, cluster, selected_hosts(cluster, limit), adopt, write_locks=False)
    # What needs --adopt can still be shown.
    report.warn(problem for problem in made.refusals if problem.code == "adopt")
    changes = _record(report, planned(made))
    if not report.as_json:
        tables.print_changes(changes)
    for what, hosts in made.not_applicable.items():
        report.print(f"Not applicable on {hostlist.fold(hosts)}: {what}.")
    if refusals := [problem for problem in made.refusals if problem.code != "adopt"]:
        raise BadInput(*refusals)
    unknown = " on the hosts that could be read" if made.problems else ""
    report.print(f"{_extent(changes)} to make{unknown}." if changes else f"Nothing differs{unknown}.")
    if changes and exit_code:
        report.fail(3)


def apply(report: Report, file: Path, lab: bool, limit: str | None, adopt: list[str], yes: bool, check: bool) -> None:
    report.fields |= {"changes": [], "unreachable": [], "checks": []}
    cluster = load(report, file, lab)
    selected = selected_hosts(cluster, limit)
    made = _plan(report, cluster, selected, adopt, write_locks=True)
    changes = _record(report, planned(made), "blocked")
    if made.refusals:
        raise BadInput(*made.refusals)
    if (removals := {c: hosts for c, hosts in changes.items() if c.action == "remove"}) and not yes:
        _confirm(removals)
    if changes:
        from hpcdeploy.deploy.apply import apply_plan

        with Progress() as progress:
            progress.say(f"Applying {_extent(changes)}")
            outcome = apply_plan(cluster, made, progress)
        changes = _record(report, outcome.changes)
        report.fields["unreachable"] += outcome.unreachable
        report.add(outcome.problems)
        if outcome.cut_short:
            raise outcome.cut_short
    done = {change: hosts for change, hosts in changes.items() if change.status == "done"}
    left = {change: hosts for change, hosts in changes.items() if change.status != "done"}
    report.print(
        (f"Made {_extent(done)}." if done else "Nothing changed.") + (f" Not made: {_extent(left)}." if left else "")
    )
    if left:
        report.fail(1)
    if check:
        run_and_report(report, cluster, selected)


def _plan(report: Report, cluster: Cluster, selected: list[Host], adopt: list[str], write_locks: bool) -> Plan:
    sections = choices("--adopt", adopt, SECTIONS)
    refused = (support.unsupported, support.unknown_systems)
    if problems := [problem for find in refused for problem in find(cluster)]:
        raise BadInput(*problems)
    with Progress() as progress:
        locked = locks.for_use(cluster, locks.deployed(cluster), progress.say, write_locks)
        progress.doing(f"Reading {count(len(selected), 'host')}")
        made = make_plan(cluster, desired_state(cluster, locked, cluster.hosts.values()), selected, sections)
    report.fields["unreachable"] = list(made.unreachable)
    report.add(made.problems)
    return made


def _record(
    report: Report, changes: Iterable[tuple[str, Change]], status: str | None = None
) -> dict[Change, list[str]]:
    folded = by_change(changes)
    rows = [{"hosts": hosts, **asdict(change), "status": change.status or status} for change, hosts in folded.items()]
    report.fields["changes"] = [{key: value for key, value in row.items() if value is not None} for row in rows]
    return folded


def _extent(changes: dict[Change, list[str]]) -> str:
    return f"{count(len(changes), 'change')} on {hostlist.fold({host for hosts in changes.values() for host in hosts})}"


def _confirm(removals: dict[Change, list[str]]) -> None:
    tables.print_changes(removals, stderr=True)
    if not sys.stdin.isatty():
        message = (
            f"The plan removes {', '.join(change.resource for change in removals)}, and there is no terminal to ask at."
        )
        raise BadInput(Problem("confirm", message, "Pass --yes."))
    if not typer.confirm("Remove these? Users are locked; their files stay.", err=True):
        raise Failure(Problem("declined", "Nothing was changed.", "Put the entries back in the file to keep them."))
