"""Hosts that were away when access was taken back, and so still give it."""

from collections.abc import Collection, Iterator

from hpcdeploy.agent.healing.observations import Claimed
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.components import all_components, desired_state
from hpcdeploy.deploy import revoking
from hpcdeploy.deploy.plan import make_plan
from hpcdeploy.maintenance.drains import Drains, scheduler_host
from hpcdeploy.spec.cluster import Cluster


def keep_out(cluster: Cluster, unreachable: Collection[str]) -> Iterator[Problem]:
    """A node that is down gets the claim of `apply`, so that it cannot return by itself.

    One that the scheduler still hears is left in service: the fault may be in the admin's own link.
    """
    missed = {name for name in unreachable if cluster.hosts[name].manages("users")}
    if not missed:
        return
    message = f"The access that was taken back stays on {fold(missed)}."
    remedy = "Run `apply` again as soon as you can reach it."
    yield Problem("access-stays", message, remedy, "warning")
    host = scheduler_host(cluster)
    if not host or host in unreachable:
        return
    drains = Drains(cluster, host)
    try:
        nodes = drains.nodes()
        if down := [name for name, node in nodes.items() if name in missed and not node.healthy]:
            drains.tell(Claimed(name, "apply") for name in down)
    except Failure as failure:
        yield from failure.problems


def with_old_access(cluster: Cluster, names: Collection[str]) -> set[str]:
    """Reads the accounts of those hosts."""
    hosts = [cluster.hosts[name] for name in names]
    users = [one for one in all_components() if one.name == revoking.COMPONENT]
    if not (parts := desired_state(cluster, {}, hosts, users)):
        return set()
    return make_plan(cluster, parts, hosts, ()).revoking_on & set(names)


def old_access(names: Collection[str]) -> Problem:
    message = f"{fold(names)} still gives access that the file has taken back."
    return Problem("access-stays", message, "Run `apply`.")
