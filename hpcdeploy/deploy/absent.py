"""Hosts that miss a run. A node then has to catch up before it takes a job again."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from hpcdeploy.agent.healing.observations import CaughtUp, Missed
from hpcdeploy.base.hostlist import expand, fold, natural
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.components import all_components, desired_state
from hpcdeploy.deploy import revoking
from hpcdeploy.deploy.changes import Plan
from hpcdeploy.deploy.history import PastRun
from hpcdeploy.deploy.plan import make_plan
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.maintenance import away
from hpcdeploy.maintenance.drains import Drains, scheduler_host
from hpcdeploy.remote.ask import Round
from hpcdeploy.spec.cluster import Cluster


def review(
    cluster: Cluster,
    plan: Plan,
    selected: Collection[str],
    state: Snapshot | None,
    runs: Sequence[PastRun],
) -> Plan:
    """Notes who will miss the plan. Without a `state`, it does not come from today's file."""
    managed = {name for name, host in cluster.hosts.items() if host.group.manage}
    if not (lacking := managed - plan.read):
        return plan
    if state:
        lacking -= _having(state.digest, runs, lacking)
    skipped = lacking.difference(selected)
    keeping: set[str] = set()
    if plan.revoking_on:
        accounts = _read_accounts(cluster, skipped - away.keeping_access(plan.overview.records))
        keeping = {*plan.unreachable, *accounts.unreachable, *accounts.revoking_on} & lacking
        keeping = {name for name in keeping if cluster.hosts[name].manages("users")}
        silent = {*plan.unreachable, *accounts.unreachable}
        plan = replace(plan, away=plan.away | away.away(cluster, plan.overview, keeping & silent))
    out = {name for name, record in plan.overview.records.items() if record.is_out}
    draining = _to_drain(cluster, plan, keeping - out)
    if draining:
        plan = plan.asking(f"drains {fold(draining)}, where the access that it takes back stays")
    missed = (
        Missed(name, keeps_access=name in keeping, in_service=name not in draining)
        for name in sorted(lacking, key=natural)
        if name not in skipped or name in keeping or name in out
    )
    return replace(plan, missed=tuple(missed))


def _having(digest: str, runs: Sequence[PastRun], names: set[str]) -> set[str]:
    """Those that got this state from an earlier run, with no other state since."""
    having: set[str] = set()
    for entry in (run.entry for run in reversed(runs)):
        if entry.state != digest:
            break
        if entry.succeeded:
            reached = names.intersection(expand(entry.limit)) if entry.limit else names
            having |= reached.difference(expand(entry.missed or ""))
    return having


def _to_drain(cluster: Cluster, plan: Plan, names: set[str]) -> set[str]:
    """None beyond the brake: the fault may be in the admin's own link, or the run a first try."""
    nodes = {host.name for host in cluster.with_role("compute")} if cluster.queue else set()
    serving = (names & nodes) - plan.out_of_service
    return serving if len(serving) <= cluster.spec.healing.most_nodes(len(nodes)) else set()


def _drains(cluster: Cluster) -> Drains | None:
    host = scheduler_host(cluster)
    return Drains(cluster, host) if host else None


def note(cluster: Cluster, missed: Sequence[Missed]) -> list[Problem]:
    """Puts it in the nodes' records. A failure holds up no change."""
    nodes = [one for one in missed if cluster.hosts[one.host].has("compute")]
    if not nodes or not (drains := _drains(cluster)):
        return []
    try:
        drains.tell(nodes)
    except Failure as failure:
        message = f"Nothing keeps jobs off {fold(one.host for one in nodes)}, which is behind."
        return [*failure.problems, Problem("behind", message, "Run `apply` again.")]
    return []


def access_that_stays(plan: Plan) -> Iterator[Problem]:
    keeping = {one.host for one in plan.missed if one.keeps_access}
    yield from away.access_stays(keeping & plan.away)
    if others := keeping - plan.away:
        message = f"The access that was taken back stays on {fold(others)}."
        remedy = "Run `apply` on those hosts as soon as you can."
        yield Problem("access-stays", message, remedy)


def let_back(cluster: Cluster, plan: Plan, unfinished: Collection[str]) -> list[str]:
    """Gives the nodes that were behind, and have now caught up."""
    behind = {name for name, record in plan.overview.records.items() if record.behind}
    caught_up = sorted((behind & plan.read).difference(unfinished), key=natural)
    if caught_up and (drains := _drains(cluster)):
        drains.tell(map(CaughtUp, caught_up))
    return caught_up


def _read_accounts(cluster: Cluster, names: Collection[str]) -> Plan:
    hosts = [cluster.hosts[name] for name in sorted(names, key=natural)]
    users = [one for one in all_components() if one.name == revoking.COMPONENT]
    if not (parts := desired_state(cluster, {}, hosts, users)):
        return Plan(Round({}, {}))
    return make_plan(cluster, parts, hosts, ())


def with_old_access(cluster: Cluster, names: Collection[str]) -> set[str]:
    return _read_accounts(cluster, names).revoking_on & set(names)


def old_access(names: Collection[str]) -> Problem:
    message = f"{fold(names)} still gives access that the file has taken back."
    return Problem("access-stays", message, "Run `apply`.")
