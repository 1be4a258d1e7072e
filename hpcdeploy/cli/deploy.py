"""plan, apply and validate."""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import typer

from hpcdeploy import checks, hostlist
from hpcdeploy.checks.survey import Survey
from hpcdeploy.cli import tables
from hpcdeploy.cli.describe import load
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.report import Report
from hpcdeploy.cli.tables import count
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import support
from hpcdeploy.deploy.changes import Change, Plan, by_change, planned
from hpcdeploy.deploy.plan import make_plan
from hpcdeploy.envs import locks
from hpcdeploy.problems import BadInput, Failure, Problem
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.models import SECTIONS
from hpcdeploy.spec.rules import sentences
from hpcdeploy.spec.suggest import suggest
from hpcdeploy.state import measured

_GROUPS = ("host", "gpu", "nccl", "net", "mpi", "storage", "scheduler", "env")


def plan(report: Report, file: Path, lab: bool, limit: str | None, adopt: list[str], exit_code: bool) -> None:
    report.fields |= {"changes": [], "unreachable": []}
    cluster = load(report, file, lab)
    made = _plan(report, cluster, _selected(cluster, limit), adopt, write_locks=False)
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
    selected = _selected(cluster, limit)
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
        _check(report, cluster, selected, [], None, strict=False)


def validate(
    report: Report, file: Path, lab: bool, limit: str | None, only: list[str], user: str | None, strict: bool
) -> None:
    report.fields["checks"] = []
    cluster = load(report, file, lab)
    groups = _choices("--only", only, _GROUPS)
    if problems := checks.unsupported_overrides(cluster):
        raise BadInput(*problems)
    if user and not cluster.spec.become:
        raise BadInput(Problem("usage", "--as needs root, and the file has `become: false`.", "Leave it out."))
    _check(report, cluster, _selected(cluster, limit), groups, user, strict)


def _choices(flag: str, given: list[str], allowed: tuple[str, ...]) -> list[str]:
    words = [word.strip() for value in given for word in value.split(",")]
    if unknown := [word for word in words if word not in allowed]:
        raise BadInput(*(Problem("usage", f"{flag} has no {word!r}.", suggest(word, allowed)) for word in unknown))
    return words


def _selected(cluster: Cluster, limit: str | None) -> list[Host]:
    if not cluster.hosts:
        raise BadInput(cluster.document.problem(("nodes",), "missing", "The file has no hosts.", "Add `nodes`."))
    try:
        hosts = cluster.select(["all"] if limit is None else hostlist.terms(limit))
    except ValueError as error:
        raise BadInput(Problem("usage", *sentences(error), path="--limit")) from None
    if not hosts:
        raise BadInput(Problem("usage", "It selects no host.", "Name groups, sets or hosts.", path="--limit"))
    return hosts


def _plan(report: Report, cluster: Cluster, selected: list[Host], adopt: list[str], write_locks: bool) -> Plan:
    sections = _choices("--adopt", adopt, SECTIONS)
    refused = (support.unsupported, support.unlockable, support.unknown_systems, checks.unsupported_overrides)
    if problems := [problem for find in refused for problem in find(cluster)]:
        raise BadInput(*problems)
    managed = any(host.manages("environments") for host in cluster.hosts.values())
    with Progress() as progress:
        locked = locks.for_use(cluster, cluster.spec.environments if managed else (), progress.say, write_locks)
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


def _check(
    report: Report, cluster: Cluster, hosts: list[Host], only: list[str], user: str | None, strict: bool
) -> None:
    with Progress() as progress:
        progress.say(f"Checking {hostlist.fold(host.name for host in hosts)}")
        results = checks.run_checks(Survey(cluster, hosts, user), only, progress.doing)
    report.fields["checks"] = [asdict(result) for result in results]
    measured.save(cluster, ((r.id, r.hosts, r.measured, r.unit) for r in results))
    if not report.as_json:
        tables.print_checks(results)
    if any(result.status == "fail" or (strict and result.status != "pass") for result in results):
        report.fail(1)
