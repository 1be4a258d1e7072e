"""Takes the nodes that failed a check out of service. Their running jobs go on."""

from collections.abc import Sequence

from hpcdeploy.agent.health import policy
from hpcdeploy.agent.health.policy import Fault
from hpcdeploy.agent.health.result import Result
from hpcdeploy.base.problems import Problem
from hpcdeploy.maintenance.drains import Drains


def culprits(results: Sequence[Result], nodes: set[str]) -> tuple[dict[str, Fault], list[Problem]]:
    """The nodes to drain, each with its fault; and a warning for each failure that drains none."""
    tested: dict[str, set[str]] = {}
    failed: dict[str, set[str]] = {}
    for result in results:
        if result.status != "skip":
            tested.setdefault(result.id, set()).update(nodes.intersection(result.hosts))
        if result.status == "fail":
            failed.setdefault(result.id, set()).update(nodes.intersection(result.hosts))
    faults: dict[str, Fault] = {}
    spared: dict[str, str] = {}
    for result in results:
        if result.status != "fail" or nodes.isdisjoint(result.hosts):
            continue
        if not result.pinned:
            spared[result.id] = "it is not pinned on single hosts"
        elif 1 < len(failed[result.id]) == len(tested[result.id]):
            spared[result.id] = "it fails on every node that was tested"
        else:
            for host in nodes.intersection(result.hosts):
                faults.setdefault(host, Fault(result.id, result.message))
    remedy = "Look at the cluster file and the network first. You can still drain a node by hand."
    return faults, [
        Problem("not-drained", f"{check} drains no node, because {why}.", remedy, "warning")
        for check, why in spared.items()
    ]


def drain_culprits(drains: Drains, faults: dict[str, Fault]) -> dict[str, Fault]:
    """Gives those that were drained. One that has a reason already keeps it."""
    nodes = drains.nodes() if faults else {}
    fresh = {name: faults[name] for name in nodes if name in faults and not nodes[name].reason}
    drains.drain({name: policy.reason(*fault) for name, fault in fresh.items()})
    return fresh
