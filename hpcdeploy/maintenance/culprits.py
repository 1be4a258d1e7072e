"""Takes the nodes that failed a check out of service. Their running jobs go on."""

from collections.abc import Sequence
from dataclasses import replace

from hpcdeploy.agent.healing.observations import Named
from hpcdeploy.agent.health.result import Result
from hpcdeploy.base.problems import Problem
from hpcdeploy.maintenance import proof
from hpcdeploy.maintenance.drains import Drains


def culprits(results: Sequence[Result], nodes: set[str]) -> tuple[list[Result], list[Problem]]:
    """The failures that drain nodes, and a warning for each that drains none."""
    tested: dict[str, set[str]] = {}
    failed: dict[str, set[str]] = {}
    for result in results:
        if result.status != "skip":
            tested.setdefault(result.id, set()).update(nodes.intersection(result.hosts))
        if result.status == "fail":
            failed.setdefault(result.id, set()).update(nodes.intersection(result.hosts))
    faults = []
    spared: dict[str, str] = {}
    for result in results:
        if result.status != "fail" or nodes.isdisjoint(result.hosts):
            continue
        if not result.pinned:
            spared[result.id] = "it is not pinned on single hosts"
        elif 1 < len(failed[result.id]) == len(tested[result.id]):
            spared[result.id] = "it fails on every node that was tested"
        else:
            faults.append(replace(result, hosts=tuple(h for h in result.hosts if h in nodes)))
    remedy = "Look at the cluster file and the network first. You can still drain a node by hand."
    return faults, [
        Problem("not-drained", f"{check} drains no node, because {why}.", remedy, "warning")
        for check, why in spared.items()
    ]


def drain_culprits(drains: Drains, failures: Sequence[Result]) -> list[str]:
    """Gives the nodes that were in service. The others get the fault besides what they have."""
    hosts = list(dict.fromkeys(host for failure in failures for host in failure.hosts))
    if not hosts:
        return []
    before = drains.tell(map(Named, hosts))
    after = drains.tell(proof.observed(failures, hosts, before.now))
    return [
        name
        for name, own in after.records.items()
        if own.is_out and not before.records[name].is_out
    ]
