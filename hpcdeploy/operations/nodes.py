"""node drain, node resume and node history."""

from dataclasses import dataclass, field

from hpcdeploy.agent.health import policy
from hpcdeploy.agent.health.events import Event
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.maintenance import node_history
from hpcdeploy.maintenance.drains import Drains, scheduler_host
from hpcdeploy.maintenance.rolling import faults
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.cluster import Cluster


@dataclass(frozen=True)
class DrainRequest:
    source: Source
    hosts: str
    reason: str


@dataclass
class DrainResult(Outcome):
    drained: list[str] = field(default_factory=list)
    # They go on.
    jobs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ResumeRequest:
    source: Source
    hosts: str
    force: bool = False


@dataclass
class ResumeResult(Outcome):
    resumed: list[str] = field(default_factory=list)
    # The failures that keep the others out.
    checks: list[Result] = field(default_factory=list)


@dataclass(frozen=True)
class NodeHistoryRequest:
    source: Source
    hosts: str | None = None


@dataclass
class NodeHistoryResult(Outcome):
    events: list[Event] = field(default_factory=list)


def _selected(cluster: Cluster, selector: str) -> tuple[Drains, dict[str, Node]]:
    names = [host.name for host in selected_hosts(cluster, selector, "SEL")]
    if not (host := scheduler_host(cluster)):
        message = "Only a scheduler can take a node out of service, and the file declares none."
        raise BadInput(Problem("usage", message, "Add `scheduler`."))
    drains = Drains(cluster, host)
    known = drains.nodes()
    if not (nodes := {name: known[name] for name in names if name in known}):
        message = f"The scheduler has none of {fold(names)}."
        raise BadInput(Problem("usage", message, "Name compute hosts.", path="SEL"))
    return drains, nodes


def drain(request: DrainRequest, listener: Listener) -> DrainResult:
    result = DrainResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        reason = policy.one_line(request.reason)
        if not policy.is_an_admins(reason):
            message = f"{reason!r} would be taken for no reason, or for one of hpcdeploy's."
            raise BadInput(Problem("usage", message, "Say why in your own words.", path="--reason"))
        drains, nodes = _selected(cluster, request.hosts)
        drains.drain(dict.fromkeys(nodes, reason))
        result.drained = list(nodes)
        events = [
            node_history.by_admin(
                name, "drained", f"{reason} (before: {node.reason})" if node.reason else reason
            )
            for name, node in nodes.items()
        ]
        result.add(node_history.record(cluster, events))
        result.jobs = [job.id for job in drains.jobs() if not job.nodes.isdisjoint(nodes)]
    return result


def resume(request: ResumeRequest, listener: Listener) -> ResumeResult:
    result = ResumeResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        drains, nodes = _selected(cluster, request.hosts)
        out = {name: node for name, node in nodes.items() if node.drained or not node.healthy}
        failures = {} if request.force or not out else _failures(cluster, out, listener)
        result.checks = list(dict.fromkeys(failures.values()))
        passed = [name for name in out if name not in failures]
        drains.resume(passed)
        result.resumed = passed
        said = "Resumed with no checks." if request.force else "It passes its checks."
        events = [node_history.by_admin(name, "resumed", said) for name in passed]
        events += [node_history.by_admin(n, "failed", f.message, f.id) for n, f in failures.items()]
        result.add(node_history.record(cluster, events))
        if failures:
            message = f"Still out of service: {fold(failures)}."
            result.add([Problem("not-resumed", message, "Mend what fails, or pass --force.")])
    return result


def _failures(cluster: Cluster, nodes: dict[str, Node], listener: Listener) -> dict[str, Result]:
    from hpcdeploy.operations.validate import quick_results

    listener.say(f"Checking {fold(nodes)}")
    # With the controller, so that a single host has a peer for the checks of the network.
    peers = [cluster.controller.name] if cluster.controller else []
    drained_for = [fault.check for node in nodes.values() if (fault := policy.fault_of(node))]
    results = quick_results(cluster, cluster.select([*nodes, *peers]), listener, drained_for)
    # That a node is down is why it is here.
    failures = [
        result
        for result in results
        if result.status == "fail" and (result.id, result.measured) != ("scheduler.nodes", "down")
    ]
    return faults(failures, nodes)


def history(request: NodeHistoryRequest, listener: Listener) -> NodeHistoryResult:
    result = NodeHistoryResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        names = {host.name for host in selected_hosts(cluster, request.hosts, "SEL")}
        everything = node_history.read(cluster)
        result.events = [e for e in everything if request.hosts is None or e.host in names]
    return result
