"""node reboot and node update, on the rolling loop."""

import contextlib
import json
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field

from hpcdeploy.agent.healing.record import Work
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.maintenance import node_history, reboots, updates
from hpcdeploy.maintenance.rolling import Pace, Rolling
from hpcdeploy.operations.audit import Audit
from hpcdeploy.operations.changes import count
from hpcdeploy.operations.changing import ApplyResult, ChangeOptions, ChangeRun
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.remote.ask import Unknown, run_on, run_on_each
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.parts import state_folder

_GOES_ON_MINUTES = 24 * 60


@dataclass(frozen=True)
class ServiceRequest:
    source: Source
    hosts: str
    options: ChangeOptions = field(default_factory=ChangeOptions)


@dataclass
class ServiceResult(ApplyResult):
    rebooted: list[str] = field(default_factory=list)
    # The packages, by host.
    updated: dict[str, list[str]] = field(default_factory=dict)


def reboot(request: ServiceRequest, listener: Listener) -> ServiceResult:
    return _roll(_Reboot, request, listener)


def update(request: ServiceRequest, listener: Listener) -> ServiceResult:
    return _roll(_Update, request, listener)


def _roll(kind: type["_Reboot"], request: ServiceRequest, listener: Listener) -> ServiceResult:
    result = ServiceResult()
    with result.catching(), Audit(result) as audit:
        cluster = request.source.load(result, listener)
        names = [host.name for host in selected_hosts(cluster, request.hosts, "SEL")]
        _refuse_what_is_not_ours(cluster, names)
        with ChangeRun(result, listener, cluster, f"node {kind.work}", request.options) as run:
            if not run.lock:
                return result
            action = kind(cluster, run, result, listener)
            due = action.due(names)
            if due and not request.options.yes:
                listener.confirm(f"This {kind.work}s {fold(due)}, each once its jobs have ended")
            audit.begin(cluster, f"node {kind.work}", names)
            action.begin()
            pace = Pace(request.options.batch, run.wait)
            check = run.check(cluster)
            rolling = Rolling(cluster, action, pace, check, listener, run.lock.require)
            try:
                _go_round(cluster, rolling, action, set(names) - action.failed(names), due)
            finally:
                # Its age counts from here, however long the run has waited.
                with contextlib.suppress(Failure):
                    action.begin()
                result.add([*action.problems(), *rolling.warnings()])
            if result.ok:
                action.end()
    return result


def _go_round(
    cluster: Cluster, rolling: Rolling, action: "_Reboot", selected: set[str], due: set[str]
) -> None:
    nodes = {name for name in selected if cluster.hosts[name].has("compute")}
    if rolling.drains and nodes:
        rolling.return_to_service(nodes - due)
    rolling.roll(due - nodes)
    rolling.roll(due & nodes)


def _refuse_what_is_not_ours(cluster: Cluster, names: Collection[str]) -> None:
    if not cluster.spec.become or cluster.connection == "local":
        message = "This needs root, on other machines than this one."
        raise BadInput(Problem("usage", message, "Use the system's own commands."))
    if unmanaged := [name for name in names if not cluster.hosts[name].manages("base")]:
        message = f"The file does not let hpcdeploy change {fold(unmanaged)}."
        raise BadInput(Problem("usage", message, "Add `base` to `manage`, or leave them out."))


class _Reboot:
    work: Work = "reboot"
    remedy = "Mend the cause, and run the same command again."

    def __init__(
        self, cluster: Cluster, run: ChangeRun, result: ServiceResult, listener: Listener
    ) -> None:
        assert run.lock
        self._cluster = cluster
        self._lock = run.lock
        self._result = result
        self._listener = listener
        self._failures: dict[str, str] = {}
        # It has each host's boot id from when the reboot began, until that has ended.
        self._record = f"{state_folder(cluster)}/reboot.json"
        self._began: dict[str, str | None] = {}

    def due(self, names: Collection[str]) -> set[str]:
        now, self._failures = run_on_each(self._cluster, names, reboots.BOOT_ID)
        self._began = {name: now.get(name) for name in names}
        # What an older run rebooted may well need it again.
        recent = Run(
            f'cat -- {self._record} && [ "$(find {self._record} -mmin -{_GOES_ON_MINUTES})" ]'
        )
        with contextlib.suppress(Unknown, ValueError):
            (text,) = run_on(self._cluster, self._lock.host, recent)
            if (earlier := json.loads(text)).keys() == self._began.keys():
                self._began = {name: earlier[name] or now.get(name) for name in names}
        due = {name for name in now if now[name] == self._began[name]}
        if done := now.keys() - due:
            self._listener.say(f"Going on with an earlier run. Rebooted since: {fold(done)}")
        return due

    def begin(self) -> None:
        if error := self._lock.store(self._record, json.dumps(self._began).encode()):
            message = f"{self._record} cannot be written on {self._lock.host}: {error}."
            raise Failure(Problem("rollout", message, self.remedy))

    def end(self) -> None:
        run_on_each(self._cluster, [self._lock.host], Run(shlex.join(["rm", "-f", self._record])))

    def act(self, hosts: frozenset[str]) -> None:
        self._lock.outlasts_reboot = self._lock.host in hosts
        self._failures |= reboots.reboot(self._cluster, hosts, self._listener)
        back = sorted(hosts - self._failures.keys(), key=natural)
        self._result.rebooted += back
        self._note("rebooted", dict.fromkeys(back, f"By `node {self.work}`."))
        self._lock.require()

    def _note(self, event: str, messages: dict[str, str]) -> None:
        events = [node_history.by_admin(host, event, text) for host, text in messages.items()]
        self._result.add(node_history.record(self._cluster, events))

    def failed(self, hosts: Collection[str]) -> set[str]:
        return self._failures.keys() & set(hosts)

    unfinished = failed

    def problems(self) -> list[Problem]:
        alike: dict[str, list[str]] = {}
        for host, why in self._failures.items():
            alike.setdefault(why.rstrip("."), []).append(host)
        return [
            Problem("failed", f"Cannot {self.work} {fold(hosts)}: {why}.", self.remedy)
            for why, hosts in alike.items()
        ]


class _Update(_Reboot):
    """It needs no record: a host that is done has nothing pending."""

    work: Work = "update"

    def due(self, names: Collection[str]) -> set[str]:
        self._listener.doing("Looking for updates")
        printed, self._failures = run_on_each(self._cluster, names, updates.PENDING)
        self._pending = {host: text.split() for host, text in printed.items() if text}
        return set(self._pending)

    def begin(self) -> None:
        pass

    def end(self) -> None:
        pass

    def act(self, hosts: frozenset[str]) -> None:
        self._listener.say(f"Updating {fold(hosts)}")
        printed, failed = run_on_each(self._cluster, hosts, updates.INSTALL)
        self._failures |= {host: f"{why}. {updates.LOG} has more" for host, why in failed.items()}
        notes = {}
        for host in sorted(printed, key=natural):
            if packages := [name for name in self._pending[host] if name != updates.REBOOT_IS_DUE]:
                self._result.updated[host] = packages
                notes[host] = f"{count(len(packages), 'package')}: {', '.join(packages)[:200]}"
        self._note("updated", notes)
        if due := frozenset(host for host in printed if updates.REBOOT_IS_DUE in printed[host]):
            super().act(due)
