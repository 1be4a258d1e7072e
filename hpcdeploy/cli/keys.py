"""rotate-key."""

from dataclasses import replace

from hpcdeploy.agent.hostlist import fold
from hpcdeploy.agent.problems import BadInput, Failure, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.cli import changing
from hpcdeploy.cli.changing import Flags, Run
from hpcdeploy.cli.selection import selected_hosts
from hpcdeploy.cli.source import Source
from hpcdeploy.cli.validate import Flags as Checks
from hpcdeploy.cli.validate import run_and_report
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import support
from hpcdeploy.remote.ask import Unknown, run_on
from hpcdeploy.schedulers.slurm import munge
from hpcdeploy.spec.cluster import Cluster


def rotate_key(report: Report, source: Source) -> None:
    report.fields |= changing.fields()
    cluster = source.load(report)
    hosts, members = (
        selected_hosts(cluster, None),
        cluster.with_role("controller", "login", "compute"),
    )
    if cluster.scheduler != "slurm" or any(not host.manages("scheduler") for host in members):
        message = (
            "The key can be changed only where Slurm is declared, and managed on all its hosts."
        )
        raise BadInput(
            cluster.document.problem(("manage",), "usage", message, "Add `scheduler` to `manage`.")
        )
    if problems := support.unknown_systems(cluster):
        raise BadInput(*problems)
    # All in one stage, so that the hosts change keys within a second or two of each other.
    parts = [
        replace(part, stage="controller")
        for part in desired_state(cluster, {}, members, [munge.munge])
    ]
    with Run(report, cluster, "rotate-key", Flags(validate=False)) as run:
        before = changing.look(report, cluster, parts, members, ())
        if before.refusals:
            raise BadInput(*before.refusals)
        if behind := {item.part.host for item in before.pending}:
            raise BadInput(
                Problem("usage", f"munge differs on {fold(behind)}.", "Run `apply` first.")
            )
        _make_key(cluster)
        run.make(cluster, parts, hosts, None)
    run_and_report(report, cluster, members, Checks(only=["scheduler.munge"]))


def _make_key(cluster: Cluster) -> None:
    assert cluster.controller
    controller = cluster.controller.name
    try:
        run_on(cluster, controller, munge.new_key(cluster))
    except Unknown as error:
        raise Failure(
            Problem("key", f"{controller} made no new key: {error}.", "Mend that, and try again.")
        ) from None
