"""status: what is in service, what runs, and what differs. It takes one round trip to each host."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from hpcdeploy.agent.healing.questions import Oversee, Overview
from hpcdeploy.agent.healing.record import OFFENDER, Record
from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.schedulers.interface import Job, Node, SchedulerError
from hpcdeploy.agent.schedulers.slurm import count_gpus
from hpcdeploy.agent.watch import control
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.checks.store import last_checks
from hpcdeploy.checks.store.last_checks import LastChecks
from hpcdeploy.deploy import absent
from hpcdeploy.deploy.changes import Plan, planned
from hpcdeploy.deploy.plan import make_plan
from hpcdeploy.envs import locks
from hpcdeploy.maintenance import away
from hpcdeploy.maintenance.drains import record_keeper, scheduler_host
from hpcdeploy.operations.changes import folded
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.plan import wanted
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.operations.windows import Maintenance, described
from hpcdeploy.remote.ask import Round, Unknown
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.parts import Part

State = Literal["idle", "busy", "draining", "drained", "down", "unreachable"]
_GPUS_AT_WORK = Run("nvidia-smi --query-compute-apps=gpu_uuid --format=csv,noheader", 10)


@dataclass(frozen=True)
class NodeFault:
    check: str
    since: str
    message: str
    # The same for all nodes that got the fault at once.
    incident: str | None = None


@dataclass(frozen=True)
class NodeStatus:
    host: str
    state: State
    reason: str | None
    since: str | None
    jobs: list[str]
    faults: list[NodeFault] = field(default_factory=list)


@dataclass(frozen=True)
class GpuUse:
    total: int
    used: int
    # On nodes that are in service.
    free: int


@dataclass(frozen=True)
class Queue:
    running: int
    waiting: int
    # The state of each partition that is not up.
    closed: dict[str, str]


@dataclass(frozen=True)
class IdleJob:
    """It holds GPUs that it has not used for an hour."""

    job: str
    user: str
    gpus: int


@dataclass(frozen=True)
class Drift:
    changes: int
    hosts: list[str]
    # The hosts whose state cannot be read, and so may differ too.
    unknown: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class HeldFault:
    host: str
    check: str
    message: str


@dataclass(frozen=True)
class Brake:
    on: bool
    max_out: int
    # The faults of nodes that are still in service.
    held: list[HeldFault]


@dataclass(frozen=True)
class HealingStatus:
    state: Literal["on", "off", "stopped"]
    # Nodes in service whose own checks have not been heard of lately.
    unchecked: list[str] = field(default_factory=list)
    # Why each of these has had no load test.
    not_load_tested: dict[str, str] = field(default_factory=dict)


@dataclass
class StatusResult(Outcome):
    nodes: list[NodeStatus] = field(default_factory=list)
    gpus: GpuUse | None = None
    queue: Queue | None = None
    drift: Drift | None = None
    last_checks: LastChecks | None = None
    brake: Brake | None = None
    healing: HealingStatus | None = None
    repeat_offenders: list[str] = field(default_factory=list)
    idle_gpus: list[IdleJob] = field(default_factory=list)
    # Nodes that an admin or healing has taken out. They do not fail the command.
    away: list[str] = field(default_factory=list)
    # Nodes that have missed an apply.
    behind: list[str] = field(default_factory=list)
    # Those that are open, and those to come.
    windows: list[Maintenance] = field(default_factory=list)


def status(source: Source, listener: Listener) -> StatusResult:
    result = StatusResult()
    with result.catching():
        cluster = source.load(result, listener)
        hosts = selected_hosts(cluster, None)
        parts = _desired(result, listener, cluster)
        plan = make_plan(cluster, parts or [], hosts, (), partial(_questions, cluster))
        result.add(problem for problem in plan.problems if problem.code == "unreachable")
        result.add(plan.releases.differing)
        if parts is not None and any(host.group.manage for host in hosts):
            result.drift = _drift(plan)
            result.add(_unread(plan))
        result.last_checks = last_checks.read(cluster)
        _Reading(cluster, plan.looked, result).fill()
        _note_absences(cluster, plan, result)
        present = [node for node in result.nodes if node.host not in result.away]
        out = any(node.state not in ("idle", "busy") or node.faults for node in present)
        if out or (result.queue and result.queue.closed):
            result.fail(1)
    return result


def _note_absences(cluster: Cluster, plan: Plan, result: StatusResult) -> None:
    records = {name: own for name, own in plan.overview.records.items() if name in cluster.hosts}
    taken_out = {name for name, own in records.items() if own.is_taken_out}
    result.away = sorted(plan.away | (taken_out - plan.excluded), key=natural)
    result.behind = [name for name, own in records.items() if own.behind]
    result.windows = [described(window) for window in plan.overview.windows]

    keeping = away.keeping_access(plan.overview.records) & records.keys()
    silent = plan.away.intersection(plan.unreachable)
    result.add(away.access_stays(keeping & silent))
    if keeping - silent:
        result.add([absent.old_access(keeping - silent)])
    if plan.revoking_on - keeping:
        result.warn([absent.old_access(plan.revoking_on - keeping)])

    is_planned = all(records[name].hold or records[name].window for name in result.away)
    if len(result.away) == len(cluster.with_role("compute")) and not is_planned:
        result.add([Problem("no-nodes", "No node is in service.", "Mend their faults.")])


def _desired(result: Outcome, listener: Listener, cluster: Cluster) -> list[Part] | None:
    """None where it would take solving a lock, or where `plan` would refuse the file."""
    try:
        if any(not locks.lock_path(cluster, name).exists() for name in locks.deployed(cluster)):
            message = "Drift is not shown, because a lock is missing."
            raise Failure(Problem("missing-lock", message, "Run `hpcdeploy lock`."))
        return list(wanted(cluster, listener, write_locks=False).parts)
    except Failure as failure:
        result.warn(failure.problems)
        return None


def _drift(plan: Plan) -> Drift:
    changes = planned(plan)
    hosts = sorted({host for host, _ in changes}, key=natural)
    return Drift(len(folded(changes)), hosts, sorted(plan.excluded, key=natural))


def _unread(plan: Plan) -> Iterator[Problem]:
    if hosts := plan.excluded.difference(plan.unreachable, plan.away):
        message = f"The state of {fold(hosts)} cannot be read, so its drift is not known."
        yield Problem("unreadable", message, "`hpcdeploy plan` says why.")


def _left_by_runs(records: Mapping[str, Record]) -> Iterator[Problem]:
    commands = {"apply": "apply", "reboot": "node reboot", "update": "node update"}
    for work, command in commands.items():
        if hosts := [name for name, own in records.items() if own.claim and own.claim.work == work]:
            message = f"{fold(hosts)} is out of service for `{command}`, which is not running."
            remedy = f"Run `{command}` again, or `node resume`."
            yield Problem("run-ended", message, remedy, "warning")


def _questions(cluster: Cluster, host: str) -> Iterator[Question[Any]]:
    scheduler = cluster.queue
    if scheduler and host == scheduler_host(cluster):
        yield from (scheduler.nodes, scheduler.jobs, scheduler.closed_partitions)
        if scheduler.node_details:
            yield scheduler.node_details
        if cluster.scheduler == "slurm":
            yield control.COMMENTS
    if cluster.hosts[host].group.spec.gpus and not (scheduler and scheduler.node_details):
        yield _GPUS_AT_WORK


class _Reading:
    def __init__(self, cluster: Cluster, looked: Round, result: StatusResult) -> None:
        self._cluster = cluster
        self._looked = looked
        self._result = result
        self._nodes: dict[str, Node] = {}
        self._jobs: dict[str, list[Job]] = {}
        self._since: dict[str, str] = {}
        self._used: dict[str, int] = {}
        self._records: dict[str, Record] = {}

    def fill(self) -> None:
        cluster = self._cluster
        result = self._result
        silent = None
        if host := scheduler_host(cluster):
            try:
                self._read_scheduler(host)
            except (Unknown, SchedulerError) as error:
                silent = "the scheduler does not answer"
                message = f"The scheduler on {host} does not answer: {str(error).rstrip('.')}."
                result.add([Problem("scheduler", message, "Run `validate --only scheduler`.")])
            else:
                self._read_records()
        result.nodes = [
            self._node(name, silent)
            for name, own in cluster.hosts.items()
            if own.has("compute") or name in self._looked.unreachable
        ]
        result.gpus = self._gpus()
        result.repeat_offenders = [n for n, own in self._records.items() if OFFENDER in own.faults]

    def _text(self, host: str, question: Run) -> str:
        output = self._looked.of(host)[question]
        if output.code:
            raise Unknown(output.gist())
        return output.out

    def _read_scheduler(self, host: str) -> None:
        cluster = self._cluster
        scheduler = cluster.queue
        assert scheduler and cluster.spec.scheduler
        self._nodes = scheduler.read_nodes(self._text(host, scheduler.nodes))
        jobs = scheduler.read_jobs(self._text(host, scheduler.jobs))
        for job in jobs:
            for name in job.nodes:
                self._jobs.setdefault(name, []).append(job)
        running = sum(bool(job.nodes) for job in jobs)
        rows = map(str.split, self._text(host, scheduler.closed_partitions).splitlines())
        closed = {row[0]: row[1] for row in rows if len(row) == 2}
        self._result.queue = Queue(running, len(jobs) - running, closed)
        if cluster.scheduler == "slurm":
            marked = control.with_idle_gpus(self._text(host, control.COMMENTS))
            self._result.idle_gpus = [IdleJob(*row) for row in marked]
        if scheduler.node_details:
            for line in self._text(host, scheduler.node_details).splitlines():
                name, since, gres = line.split("|", 2)
                self._used[name] = count_gpus(gres)
                if since[:1].isdigit():
                    self._since[name] = since

    def _read_records(self) -> None:
        keeper, place = record_keeper(self._cluster)
        try:
            overview = self._looked.of(keeper)[Oversee(place)]
        except Unknown as error:
            message = f"The nodes' faults on {keeper} cannot be read: {str(error).rstrip('.')}."
            self._result.add([Problem("node-record", message, "Mend that, and look again.")])
            return
        self._records = overview.records
        if overview.no_run_is_alive:
            self._result.add(_left_by_runs(overview.records))
        if self._cluster.scheduler == "slurm":
            self._read_healing(overview, keeper)

    def _read_healing(self, overview: Overview, keeper: str) -> None:
        result = self._result
        if not overview.heals:
            result.healing = HealingStatus("off")
            return
        trouble = overview.healer_trouble
        result.healing = HealingStatus(
            "stopped" if trouble else "on", overview.unchecked, overview.untested
        )
        held = [
            HeldFault(name, fault.check, fault.message)
            for name, record in overview.records.items()
            for fault in record.faults.values()
            if not record.is_out
        ]
        result.brake = Brake(overview.brake_is_on, overview.max_out, held)
        if trouble:
            message = f"Healing has stopped on {keeper}: {trouble.rstrip('.')}."
            remedy = "Look at `journalctl -t hpcdeploy` there. `apply` starts its timer again."
            result.add([Problem("healer-stopped", message, remedy)])
        if overview.unchecked:
            message = f"No recent health check has been heard of from {fold(overview.unchecked)}."
            remedy = "Look at `journalctl -t hpcdeploy` there, or run `apply`."
            result.add([Problem("unchecked", message, remedy)])

    def _gpus_used(self, name: str) -> int:
        if name not in self._used:
            self._used[name] = 0
            with contextlib.suppress(Unknown, KeyError):
                self._used[name] = len(set(self._text(name, _GPUS_AT_WORK).split()))
        return self._used[name]

    def _node(self, name: str, silent: str | None) -> NodeStatus:
        node = self._nodes.get(name)
        jobs = [job.id for job in self._jobs.get(name, ())]
        reason = node.reason if node else None
        state: State = "busy" if jobs or self._gpus_used(name) else "idle"
        if name in self._looked.unreachable:
            state = "unreachable"
            reason = reason or self._looked.unreachable[name]
        elif node:
            state = node.plain_state(state == "busy")
            reason = reason or node.state
        elif self._cluster.queue:
            state = "down"
            reason = silent or "it is in no partition of the scheduler"
        record = self._records.get(name, Record())
        faults = [
            NodeFault(fault.check, timestamp(fault.since), fault.message, fault.incident)
            for fault in record.faults.values()
            if not fault.in_window
        ]
        if record.window and not record.hold:
            reason = f"maintenance window: {record.window}"
            if state != "unreachable":
                state = "draining" if jobs else "drained"
        if state in ("idle", "busy"):
            return NodeStatus(name, state, None, None, jobs, faults)
        causes = filter(None, (record.hold, record.claim, *record.draining_faults))
        recorded = next((timestamp(cause.since) for cause in causes), None)
        since = self._since.get(name, recorded)
        return NodeStatus(name, state, reason or None, since, jobs, faults)

    def _gpus(self) -> GpuUse:
        total = used = free = 0
        for node in self._result.nodes:
            host = self._cluster.hosts[node.host]
            if host.has("compute"):
                known = self._nodes.get(node.host)
                # The scheduler counts MIG instances.
                own = known.gpus if known and known.gpus else host.group.spec.gpu_count
                total += own
                used += self._gpus_used(node.host)
                if node.state in ("idle", "busy"):
                    free += max(own - self._gpus_used(node.host), 0)
        return GpuUse(total, used, free)
