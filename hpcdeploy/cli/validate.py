"""validate, and the checks that `apply` ends with."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hpcdeploy import checks, hostlist
from hpcdeploy.checks.survey import Survey
from hpcdeploy.cli import tables
from hpcdeploy.cli.describe import load
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.report import Report
from hpcdeploy.cli.selection import choices, selected_hosts
from hpcdeploy.problems import BadInput, Problem
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state import measured

_GROUPS = ("host", "gpu", "nccl", "net", "mpi", "storage", "scheduler", "env")


def validate(
    report: Report, file: Path, lab: bool, limit: str | None, only: list[str], user: str | None, strict: bool
) -> None:
    report.fields["checks"] = []
    cluster = load(report, file, lab)
    groups = choices("--only", only, _GROUPS)
    if problems := checks.unsupported_overrides(cluster):
        raise BadInput(*problems)
    if user and not cluster.spec.become:
        raise BadInput(Problem("usage", "--as needs root, and the file has `become: false`.", "Leave it out."))
    run_and_report(report, cluster, selected_hosts(cluster, limit), groups, user, strict)


def run_and_report(
    report: Report,
    cluster: Cluster,
    hosts: list[Host],
    only: Sequence[str] = (),
    user: str | None = None,
    strict: bool = False,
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
