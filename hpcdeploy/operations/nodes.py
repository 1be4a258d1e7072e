"""node drain, node resume and node history."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hpcdeploy.agent.healing import reasons
from hpcdeploy.agent.healing.controller import Settled
from hpcdeploy.agent.healing.observations import Checked, HoldAsked, Named, Observation, ResumeAsked
from hpcdeploy.agent.healing.record import SPEED, Fault, Record
from hpcdeploy.agent.health.events import Event, timestamp
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.traits import Needs, traits_of
from hpcdeploy.agent.schedulers import slurm_reservations as reservations
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.deploy import absent
from hpcdeploy.maintenance import node_history, proof
from hpcdeploy.maintenance.drains import Drains, scheduler_host
from hpcdeploy.operations import windows
from hpcdeploy.operations.audit import Audit
from hpcdeploy.operations.catching_up import catch_up
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.operations.windows import Maintenance
from hpcdeploy.remote.ask import run_on_each
from hpcdeploy.spec.cluster import Cluster, groups_of


@dataclass(frozen=True)
class DrainRequest:
    source: Source
    hosts: str
    reason: str | None
    # For a maintenance window.
    at: str | None = None
    length: str | None = None
    cancel: bool = False


@dataclass
class DrainResult(Outcome):
    drained: list[str] = field(default_factory=list)
    # They go on.
    jobs: list[str] = field(default_factory=list)
    window: Maintenance | None = None
    cancelled: list[Maintenance] = field(default_factory=list)


@dataclass(frozen=True)
class ResumeRequest:
    source: Source
    hosts: str
    force: bool = False


@dataclass
class ResumeResult(Outcome):
    resumed: list[str] = field(default_factory=list)
    # What keeps the others out: checks that fail, and those that could not be run again.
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
    with result.catching(), Audit(result) as audit:
        cluster = request.source.load(result, listener)
        if request.cancel:
            _cancel_windows(result, audit, cluster, request)
            return result
        is_window = request.at is not None or request.length is not None
        reason = reasons.one_line(request.reason or ("maintenance" if is_window else ""))
        if not reason:
            message = "A drain needs a reason."
            raise BadInput(
                Problem("usage", message, "Say why, for the other admins.", path="--reason")
            )
        if not reasons.is_an_admins(reason):
            message = f"{reason!r} would be taken for no reason, or for one of hpcdeploy's."
            raise BadInput(Problem("usage", message, "Say why in your own words.", path="--reason"))
        drains, nodes = _selected(cluster, request.hosts)
        if is_window:
            window = windows.new(cluster, nodes, request.at, request.length, reason)
            span = f"{timestamp(window.start)} to {timestamp(window.end)}"
            audit.begin(cluster, "node drain", nodes, f"{span}: {reason}")
            drains.change(f"reserve {fold(nodes)}", [reservations.open_window(window)])
            result.window = windows.described(window)
            if window.start > drains.tell(map(Named, nodes)).now:
                result.add(windows.endless_jobs(cluster, nodes))
        else:
            audit.begin(cluster, "node drain", nodes, reason)
            drains.tell(HoldAsked(name, reason) for name in nodes)
            result.drained = list(nodes)
        result.jobs = [job.id for job in drains.jobs() if not job.nodes.isdisjoint(nodes)]
    return result


def _cancel_windows(
    result: DrainResult, audit: Audit, cluster: Cluster, request: DrainRequest
) -> None:
    if request.at or request.length:
        message = "It cancels all of the nodes' maintenance windows."
        raise BadInput(Problem("usage", message, "Leave out --at and --for.", path="--cancel"))
    drains, nodes = _selected(cluster, request.hosts)
    cancelled = windows.to_cancel(cluster, nodes)
    audit.begin(cluster, "node drain", nodes, "--cancel")
    drains.change("cancel the window", (reservations.leave_window(w, nodes) for w in cancelled))
    for one in map(windows.described, cancelled):
        result.cancelled.append(replace(one, hosts=[name for name in one.hosts if name in nodes]))
    drains.tell(map(Named, nodes))


def resume(request: ResumeRequest, listener: Listener) -> ResumeResult:
    result = ResumeResult()
    with result.catching(), Audit(result) as audit:
        cluster = request.source.load(result, listener)
        drains, nodes = _selected(cluster, request.hosts)
        audit.begin(cluster, "node resume", nodes, "--force" if request.force else "")
        before = drains.tell(map(Named, nodes))
        records = {name: before.records[name] for name in nodes if name in before.records}
        out = [name for name, own in records.items() if own.is_out or not nodes[name].healthy]
        claimed = _being_worked_on(before)
        behind: set[str] = set()
        if not request.force:
            unclaimed = {name: records[name] for name in out if name not in claimed}
            behind = _still_behind(result, listener, cluster, unclaimed)
        out = [name for name in out if name not in behind]
        free = {n: own for n, own in records.items() if n not in claimed and n not in behind}
        asked = [name for name, own in free.items() if own.has_open or name in out]
        told: list[Observation] = []
        failures: dict[str, Result] = {}
        if request.force:
            healed = set(cluster.healed_nodes)
            faulty = [name for name in asked if free[name].faults and name in healed]
            run_on_each(cluster, faulty, proof.own_check("accept"))
        elif tested := {name: free[name] for name in asked}:
            results = _check(cluster, tested, drains.nodes(), listener)
            failures = proof.first_failures(results, tested.keys() & set(out))
            # A node that the brake keeps in service may lose a fault here, and does not leave.
            told += [
                checked if checked.host in out else replace(checked, failed=(), whole=False)
                for checked in _proofs(results, failures, tested, before.now)
            ]
        told += [ResumeAsked(n, before.now, request.force) for n in asked if n not in failures]
        after = drains.tell([*told, *map(Named, out)]) if told else before
        claimed = _being_worked_on(after)
        in_window = reservations.open_at(after.windows, after.now)
        left = {
            name: after.records[name]
            for name in out
            if name in after.records
            and (after.records[name].is_out or name in failures or name in in_window)
        }
        result.resumed = [name for name in out if name not in left]
        result.checks = [*dict.fromkeys(failures.values()), *_unproved(left, failures, claimed)]
        result.add(_still_out({n: own for n, own in left.items() if n not in in_window}, claimed))
        if reserved := left.keys() & in_window.keys():
            end = timestamp(max(in_window[name].end for name in reserved))
            message = f"{fold(reserved)} is in a maintenance window until {end}."
            result.add([Problem("in-window", message, "`node drain --cancel` ends it now.")])
    return result


def _still_behind(
    result: Outcome, listener: Listener, cluster: Cluster, records: Mapping[str, Record]
) -> set[str]:
    missed = [name for name, own in records.items() if own.behind]
    behind = catch_up(result, listener, cluster, missed) if missed else set()
    # The file may also take back access that no run has taken yet.
    if giving := absent.with_old_access(cluster, records.keys() - missed):
        result.add([absent.old_access(giving)])
    return behind | giving


def _being_worked_on(settled: Settled) -> dict[str, str]:
    return {
        name: "healing's reboot"
        if own.claim.work == "healing"
        else f"{own.claim.by}'s {own.claim.work}"
        for name, own in settled.records.items()
        if own.claim and (settled.run_is_alive or own.claim.work == "healing")
    }


def _check(
    cluster: Cluster,
    records: Mapping[str, Record],
    everyone: Mapping[str, Node],
    listener: Listener,
) -> list[Result]:
    """The quick checks, and each one that a node is out for."""
    from hpcdeploy.operations.validate import quick_results

    listener.say(f"Checking {fold(records)}")
    slow = [name for name, own in records.items() if SPEED in own.faults and everyone[name].parked]
    run_on_each(cluster, slow, proof.own_check("load-test"))
    # With the controller, so that a single host has a peer for the checks of the network.
    peers = [cluster.controller.name] if cluster.controller else []
    open_checks = sorted({check for own in records.values() for check in own.faults})
    peers += _siblings(cluster, records, everyone, open_checks)
    hosts = cluster.select([*records, *peers])
    results = quick_results(cluster, hosts, listener, open_checks, proof.had_by(records))
    return proof.of_the_nodes(results)


def _siblings(
    cluster: Cluster, tested: Mapping[str, Record], nodes: Mapping[str, Node], checks: list[str]
) -> list[str]:
    """Two in service from each node's group, if what it is out for cannot be judged alone."""
    from hpcdeploy.checks.engine.registry import traits

    table = traits()
    if not any(traits_of(table, one).needs & (Needs.SIBLINGS | Needs.PEER) for one in checks):
        return []
    chosen = []
    for group in groups_of(cluster.hosts[name] for name in tested):
        sound = [name for name in group.spec.hosts if name in nodes and nodes[name].healthy]
        chosen += sorted(sound, key=lambda name: not nodes[name].idle)[:2]
    return chosen


def _proofs(
    results: list[Result], failures: Mapping[str, Result], records: Mapping[str, Record], at: float
) -> list[Checked]:
    """A failure that no record can hold, as one between two hosts, lets nothing be closed."""
    return [
        checked
        for checked in proof.observed(results, records, at)
        if checked.host not in failures or (checked.failed and checked.whole)
    ]


def _unproved(
    left: Mapping[str, Record], failures: Mapping[str, Result], claimed: Mapping[str, str]
) -> list[Result]:
    alike: dict[Result, list[str]] = {}
    for name, record in left.items():
        for fault in () if name in failures or name in claimed else record.faults.values():
            if fault.closed_by != "admin":
                message = f"It has not passed since it found: {fault.message}"
                result = Result(fault.check, "skip", (), message, remedy=_way_to_test(fault))
                alike.setdefault(result, []).append(name)
    return [replace(result, hosts=tuple(hosts)) for result, hosts in alike.items()]


def _way_to_test(fault: Fault) -> str:
    if fault.check == SPEED:
        return "`status` has the last load test's figures. A new one needs the node empty."
    if fault.closed_by == "check":
        return f"`validate --only {fault.check}` says why it is not tested."
    return "The node has to answer the scheduler, with no process of a job left."


def _still_out(left: Mapping[str, Record], claimed: Mapping[str, str]) -> list[Problem]:
    by_run: dict[str, list[str]] = {}
    for name in left.keys() & claimed.keys():
        by_run.setdefault(claimed[name], []).append(name)
    problems = [
        Problem("claimed", f"{fold(hosts)} must stay out for {run}.", "Wait until that has ended.")
        for run, hosts in by_run.items()
    ]
    if others := left.keys() - claimed.keys():
        message = f"Still out of service: {fold(others)}."
        problems.append(Problem("not-resumed", message, "Mend what fails, or pass --force."))
    return problems


def history(request: NodeHistoryRequest, listener: Listener) -> NodeHistoryResult:
    result = NodeHistoryResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        names = {host.name for host in selected_hosts(cluster, request.hosts, "SEL")}
        everything = node_history.read(cluster)
        result.events = [e for e in everything if request.hosts is None or e.host in names]
    return result
