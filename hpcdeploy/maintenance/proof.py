"""Turns what checks found into what the nodes' records need to hear."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from hpcdeploy.agent.healing.observations import Checked, faults_of, passes_of
from hpcdeploy.agent.healing.reasons import WITHOUT_A_CHECK
from hpcdeploy.agent.healing.record import Record
from hpcdeploy.agent.healing.rules import HEALTH_CHECK
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.verdict import Had, verdicts_of
from hpcdeploy.agent.probe.command import Run

# Runs the quick checks on hosts, given what each had when it last passed.
Check = Callable[[Sequence[str], Mapping[str, Had]], list[Result]]
REACHABLE = "host.reachable"


def own_check(occasion: str) -> Run:
    """Runs a node's own health check now. It reports to the controller, as it does by itself."""
    return Run(f'SLURMD_NODENAME="$HPCDEPLOY_HOST" {HEALTH_CHECK} {occasion}', seconds=400)


def had_by(records: Mapping[str, Record]) -> dict[str, Had]:
    """A check with an open fault is not to take the node for one that it sees for the first time."""
    return {name: dict.fromkeys(own.faults, "") | own.had for name, own in records.items()}


def of_the_nodes(results: Iterable[Result]) -> list[Result]:
    """Without what only says that the scheduler has nodes out of service."""
    return [
        result
        for result in results
        if result.id != "scheduler.partitions"
        and (result.id, result.measured) != ("scheduler.nodes", "down")
    ]


def first_failures(results: Sequence[Result], hosts: Collection[str]) -> dict[str, Result]:
    failures = [result for result in results if result.status == "fail"]
    return {name: one for one in reversed(failures) for name in one.hosts if name in hosts}


def observed(results: Iterable[Result], hosts: Iterable[str], at: float) -> list[Checked]:
    """`at` is when the checks began, by the controller's clock."""
    by_host: dict[str, list[Result]] = {name: [] for name in hosts}
    for result in results:
        # The record has the scheduler's own word on a node's state.
        if not (result.id == "scheduler.nodes" and result.measured):
            for name in by_host.keys() & set(result.hosts):
                by_host[name].append(replace(result, hosts=(name,)))
    found = []
    for name, own in by_host.items():
        verdicts = verdicts_of(own, name).values()
        faults = tuple(
            replace(fault, closed_by="node") if fault.check in WITHOUT_A_CHECK else fault
            for fault in faults_of(verdicts)
        )
        passed = passes_of(verdicts)
        found.append(Checked(name, at, passed, faults, whole=REACHABLE in passed))
    return found
