"""rotate-key: gives every host a new munge key."""

from dataclasses import replace

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import support
from hpcdeploy.operations.changing import ApplyResult, ChangeOptions, ChangeRun
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.plan import look
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.operations.validate import CheckOptions, check_hosts
from hpcdeploy.remote.ask import Unknown, run_on
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.scheduler_folders import setup_of


def rotate_key(source: Source, listener: Listener) -> ApplyResult:
    result = ApplyResult()
    with result.catching():
        cluster = source.load(result, listener)
        hosts = selected_hosts(cluster, None)
        if not (key := setup_of(cluster).shared_key(cluster)):
            raise _not_ours(cluster)
        installing, new_key = key
        members = _members(cluster)
        # All in one stage, so that the hosts change keys within a second or two of each other.
        parts = [
            replace(part, stage="controller")
            for part in desired_state(cluster, {}, members, [installing])
        ]
        options = ChangeOptions(validate=False)
        with ChangeRun(result, listener, cluster, "rotate-key", options) as run:
            before = look(result, listener, cluster, parts, members)
            if before.refusals:
                raise BadInput(*before.refusals)
            if behind := {item.part.host for item in before.pending}:
                message = f"munge differs on {fold(behind)}."
                raise BadInput(Problem("usage", message, "Run `apply` first."))
            _make_key(cluster, new_key)
            run.make(cluster, parts, hosts, None)
        only_munge = CheckOptions(only=["scheduler.munge"])
        result.checks = check_hosts(result, listener, cluster, members, only_munge)
    return result


def _not_ours(cluster: Cluster) -> BadInput:
    message = "The key can be changed only where Slurm is declared, and managed on all its hosts."
    remedy = "Add `scheduler` to `manage`."
    return BadInput(cluster.document.problem(("manage",), "usage", message, remedy))


def _members(cluster: Cluster) -> list[Host]:
    members = cluster.with_role("controller", "login", "compute")
    if any(not host.manages("scheduler") for host in members):
        raise _not_ours(cluster)
    if problems := support.unknown_systems(cluster):
        raise BadInput(*problems)
    return members


def _make_key(cluster: Cluster, new_key: Run) -> None:
    assert cluster.controller
    controller = cluster.controller.name
    effects.changing()
    try:
        run_on(cluster, controller, new_key)
    except Unknown as error:
        raise Failure(
            Problem("key", f"{controller} made no new key: {error}.", "Mend that, and try again.")
        ) from None
