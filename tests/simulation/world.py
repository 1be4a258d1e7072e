"""Plays a history on simulated hosts, with hpcdeploy's own commands, healer and health check."""

import contextlib
import copy
import re

from hpcdeploy.agent.healing import reasons, record
from hpcdeploy.agent.healing.questions import Settle
from hpcdeploy.agent.watch.senses import SlurmNode
from hpcdeploy.base.log import LOG
from hpcdeploy.base.problems import Failure
from hpcdeploy.maintenance.culprits import culprits, drain_culprits
from hpcdeploy.maintenance.drains import Drains, record_keeper
from hpcdeploy.operations import nodes, servicing
from hpcdeploy.operations.changing import ChangeOptions
from hpcdeploy.operations.listener import Listener
from hpcdeploy.state.resources import LOCKED_DAY
from tests.fake import healing
from tests.fake.power import give_bmcs
from tests.fake.site import FakeSite
from tests.simulation.away import AwaySteps
from tests.simulation.histories import NODES
from tests.simulation.power import PowerSteps
from tests.simulation.watcher import Watcher

CLUSTER = """\
version: 1
name: test
os: debian-13
networks:
  cluster: {subnet: 192.0.2.0/24, mtu: 9000}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 192.0.2.1}}
  gpu:
    hosts: node[1-4]
    addresses: {cluster: 192.0.2.10 + n}
    cpus: 2
    gpus: {model: l40s, count: 2}
    bmc: {address: 192.0.2.200 + n, user: admin, password_file: /root/bmc}
users:
  ada: {uid: 2001}
  lin: {uid: 2002}
scheduler: {health_check: 30s}
healing: {max_out: 1, reboot: true, load_test: 3m, frozen_after: 1m}
"""
_LIN = "  lin: {uid: 2002}\n"
_TIMER = "hpcdeploy-heal.timer"
# What no check of a node's own can close.
_FOR_AN_ADMIN = {"net.rdma.writes", record.OFFENDER, "scheduler.hook"}


class Killed(BaseException):
    pass


class _Running:
    def __init__(self, step):
        self.step = step
        self.turns = 0


class World(AwaySteps, PowerSteps, FakeSite):
    def __init__(self, folder, monkeypatch):
        file = folder / "cluster.yaml"
        file.write_text(CLUSTER)
        self._commands = []
        self.watcher = None
        monkeypatch.setattr(LOG, "disabled", True)
        super().__init__(file, monkeypatch)
        self._controller = self.hosts["head1"]
        self._healer_lasts = None
        give_bmcs(self, monkeypatch)
        self._watch_power()
        self.deployed()
        self._cluster_at_first = self.cluster
        self._parts = [self.clock, self.scheduler, *self.hosts.values()]
        self._parts += [host.healing for host in self.hosts.values()]
        self._at_first = [_copied(vars(part)) for part in self._parts]
        self._nodes_at_first = copy.deepcopy(self.scheduler.nodes)

    def play(self, steps):
        """Raises AssertionError where an invariant does not hold."""
        self._start_afresh()
        for step in steps:
            self._do(step)
        self._converge()

    def _start_afresh(self):
        for part, fields in zip(self._parts, self._at_first, strict=True):
            vars(part).update(_copied(fields))
        self.scheduler.nodes = {name: copy.copy(n) for name, n in self._nodes_at_first.items()}
        self.scheduler.timeout = 60
        if self.cluster is not self._cluster_at_first:
            self.file.write_text(CLUSTER)
            self.cluster = self._cluster_at_first
        self.log.clear()
        self.under_jobs.clear()
        self._commands = []
        self._reasons = 0
        self._healer_lasts = None
        self.watcher = watcher = Watcher(self)
        self._watch_power()
        self.on_checked = watcher.node_checked
        self.on_reboot = watcher.node_reboots
        self.on_accept = watcher.node_accepted
        self.scheduler.on_start = watcher.job_starts
        self.scheduler.on_resume = watcher.node_returns
        self.clock.on_sleep = self._turn
        self.before_applying = lambda host, resource: watcher.being_changed.add(host)

    def load(self, result, listener):
        """In the place of a `Source`, which would read the file again."""
        return self.cluster

    def ask(self, cluster, queries, *more):
        self._turn()
        return super().ask(cluster, queries, *more)

    def _reply(self, query):
        for question in query.questions if self.watcher and self.scheduler.answering else ():
            if isinstance(question, Settle):
                is_written = not self._controller.healing.disk_is_full
                self.watcher.controller_told(question.observations, is_written)
        reply = super()._reply(query)
        if self.watcher and not isinstance(reply, str):
            for question, answer in zip(query.questions, reply.answers, strict=True):
                if isinstance(question, Settle) and "value" in answer:
                    self.watcher.run_told(answer["value"]["records"])
        return reply

    def _turn(self):
        """A command gives the rest of the world its turn."""
        if not self._commands:
            return
        running = self._commands[-1]
        step = running.step
        running.turns += 1
        if step.killed_at is not None and running.turns > step.killed_at:
            raise Killed
        for turn, other in step.meanwhile:
            if turn + 1 == running.turns:
                self._do(other)

    def heal(self):
        def dying():
            self._healer_lasts -= 1
            if self._healer_lasts < 0:
                self._healer_lasts = None
                raise Killed

        machine = self._controller.healing
        if self._healer_lasts is not None:
            machine.before_acting = dying
        lasts = self._healer_lasts
        earlier = len(machine.events)
        with contextlib.suppress(Killed), self._healing():
            super().heal()
        if self.watcher:
            self.watcher.healer_wrote(machine.events[earlier:])
        machine.before_acting = lambda: None
        if self._healer_lasts is not None:
            # It had too little to do, and is killed once it has more.
            self._healer_lasts = lasts

    def _do(self, step):
        self._commands.append(_Running(step))
        try:
            with contextlib.suppress(Killed):
                getattr(self, f"_{step.does.replace('-', '_')}")(step, self.hosts[step.node])
        finally:
            self._commands.pop()
        self.scheduler.step()
        self.watcher.after_each_step()
        self._forget_cycles()

    def _for(self, step, end):
        self.clock.later(step.seconds, end)

    def _wait(self, step, host):
        self.clock.advance(step.seconds)

    def _fault(self, step, host):
        host.faults.add(step.kind)

    def _mend(self, step, host):
        host.faults.discard(step.kind)

    def _fault_everywhere(self, step, host):
        for name in NODES:
            self._fault(step, self.hosts[name])

    def _mend_everywhere(self, step, host):
        for name in NODES:
            self._mend(step, self.hosts[name])

    def _job(self, step, host):
        self.scheduler.submit(step.seconds, host.name)
        self.scheduler.submit(20)

    def _job_fills_disk(self, step, host):
        self.scheduler.submit(step.seconds, host.name, makes="disk-full")

    def _blind(self, step, host):
        if fault := (healing.FAULTS | healing.PEER_FAULTS).get(step.kind):
            host.unjudged ^= {fault[0]}

    def _crash(self, step, host):
        if host.reachable:
            host.boot_seconds = step.seconds
            host.reboot()

    def _silence(self, step, host):
        if host.reachable:
            host.reachable = False
            self._for(step, lambda: setattr(host, "reachable", True))

    def _given_up(self, step, host):
        """As the look for dead nodes does, which test_dead_nodes.py plays."""
        self._silence(step, host)
        slurm = self.scheduler
        if slurm.answering and slurm.busy(host.name):
            node = slurm.nodes[host.name]
            node.reason = SlurmNode("", 0, slurm.state(host.name), node.reason).reason_once_down
            slurm.set_down(host.name)

    def _slurmd_dies(self, step, host):
        host.stopped.add("slurmd")
        self._for(step, lambda: host.stopped.discard("slurmd"))

    def _unkillable(self, step, host):
        stored = self._records().get(host.name)
        if not (stored and stored.hold):
            # Slurm overwrites a reason that nothing of ours has read yet.
            self.watcher.holds.pop(host.name, None)
        self.scheduler.drain(host.name, "Kill task failed (JobId=7 StepId=0)")

    def _reason(self):
        self._reasons += 1
        return f"fan {self._reasons}"

    def _scontrol_drain(self, step, host):
        self.watcher.holds[host.name] = self.clock.time()
        self.scheduler.drain(host.name, self._reason())

    def _scontrol_down(self, step, host):
        self.watcher.holds[host.name] = self.clock.time()
        self.scheduler.nodes[host.name].reason = self._reason()
        self.scheduler.set_down(host.name)

    def _scontrol_resume(self, step, host):
        self.watcher.holds.pop(host.name, None)
        self.watcher.taken_from_a_rollout.add(host.name)
        node = self.scheduler.nodes[host.name]
        node.drained = node.down = False

    def _slurm_stops(self, step, host):
        self.scheduler.answering = False
        self._for(step, lambda: setattr(self.scheduler, "answering", True))

    def _disk_fills(self, step, host):
        self._controller.healing.disk_is_full = True
        self._for(step, lambda: setattr(self._controller.healing, "disk_is_full", False))

    def _healer_stops(self, step, host):
        self._controller.stopped.add(_TIMER)
        self._for(step, lambda: self._controller.stopped.discard(_TIMER))

    def _healer_is_killed(self, step, host):
        self._healer_lasts = 3 + step.seconds % 3

    def _drain(self, step, host):
        nodes.drain(nodes.DrainRequest(self, host.name, self._reason()), Listener())

    def _resume(self, step, host):
        nodes.resume(nodes.ResumeRequest(self, host.name), Listener())

    def _force(self, step, host):
        nodes.resume(nodes.ResumeRequest(self, host.name, force=True), Listener())

    def _options(self, step):
        return ChangeOptions(yes=True, validate=step.seconds != 20, wait="100s")

    def _reboot(self, step, host):
        host.boot_seconds = step.seconds
        chosen = f"{host.name},node4"
        servicing.reboot(servicing.ServiceRequest(self, chosen, self._options(step)), Listener())

    def _update(self, step, host):
        host.updates = ["linux", "(reboot)"]
        request = servicing.ServiceRequest(self, host.name, self._options(step))
        servicing.update(request, Listener())

    def _validate(self, step, host):
        results = healing.quick_results(self, NODES, ["net.rdma.writes"])
        with contextlib.suppress(Failure):
            drain_culprits(Drains(self.cluster, "head1"), culprits(results, set(NODES))[0])

    def _edit(self, step, host):
        has_lin = _LIN in self.file.read_text()
        self.edit((_LIN, "") if has_lin else ("users:\n", f"users:\n{_LIN}"))

    def _drift(self, step, host):
        host.remove("command:links")

    def _apply(self, step, host):
        is_alone = not step.meanwhile and len(self._commands) == 1
        reached = [own for own in self.hosts.values() if own.reachable]
        had_lock = self._controller.lock_holder
        before = len(self.log)
        access = self.watcher.access_on("head1")
        out = self.scheduler.reasons() if is_alone and self.scheduler.answering else {}
        away = {name for name in out if not self.hosts[name].reachable}
        flags = ("--yes", "--wait", "100s") if step.seconds != 5 else ()
        try:
            document = self.run("apply", "--no-validate", *flags, code=None)
        finally:
            if self.watcher.access_on("head1") != access:
                self.watcher.behind |= away
            if not had_lock:
                self.watcher.being_changed.clear()
        codes = {problem["code"] for problem in document["problems"]}
        if is_alone and self.code == 2:
            assert self.log[before:] == [], "Exit code 2 has changed something"
        elif is_alone and "lin" not in self.cluster.spec.users and "locked" not in codes:
            for own in reached:
                expiry = own.accounts["lin"].expiry_day
                assert expiry == LOCKED_DAY, f"lin still has access to {own.name}"
        assert not [one for one in self.under_jobs if one[1] == "command:links"] or (
            self.watcher.taken_from_a_rollout
        ), "A link is changed under a job"

    def _records(self):
        text = self._controller.healing.read(record_keeper(self.cluster)[1].records)
        return record.loads(text) if text else {}

    def _needs_an_admin(self, own):
        is_dead_run = own.claim and own.claim.work != "healing"
        return own.hold or own.behind or is_dead_run or own.faults.keys() & _FOR_AN_ADMIN

    def _converge(self):
        """Once faults stop, nodes return by themselves, and the rest with `apply` and `node resume`."""
        for name in NODES:
            self.hosts[name].faults.clear()
            self.hosts[name].unjudged.clear()
        self._restore_power()
        for job in self.scheduler.queue:
            job.makes = None
        self._healer_lasts = None

        def is_quiet():
            records = self._records()
            is_whole = self.scheduler.answering and not self._controller.healing.disk_is_full
            return (
                is_whole
                and not any(
                    "MAINT" in one.flags and one.end > self.clock.time()
                    for one in self.scheduler.reservations.values()
                )
                and all(host.reachable and not host.stopped for host in self.hosts.values())
                and all(
                    (name not in self.scheduler.reasons() and not records[name].has_open)
                    or (self._needs_an_admin(records[name]) and not self._heals(records[name]))
                    or self._serves_until_its_retest(records[name])
                    for name in NODES
                )
            )

        self._until(is_quiet, "Nodes do not return by themselves")
        for name, own in self._records().items():
            is_an_admins = not own.hold or re.fullmatch(
                rf"fan \d+|{reasons.SWITCHED_OFF}", own.hold.reason
            )
            assert is_an_admins, f"{name} has a hold that no admin made: {own.hold}"
        was_edited = self.cluster is not self._cluster_at_first
        if was_edited or any(own.behind for own in self._records().values()):
            self.apply("--yes")
        if any(own.has_open for own in self._records().values()):
            out = self.scheduler.reasons()
            self._until(lambda: not any(map(self.scheduler.busy, out)), "Jobs run for ever")
            result = nodes.resume(nodes.ResumeRequest(self, "gpu"), Listener())
            assert result.ok, (result.problems, result.checks, self.scheduler.reasons())
        self._until(
            lambda: not any(job.state == "PENDING" for job in self.scheduler.queue),
            "Jobs wait for ever",
        )

    def _serves_until_its_retest(self, own):
        """A load test gives way to a job that waits, even if that waits for a held node."""
        is_wanted = any(job.state == "PENDING" for job in self.scheduler.queue)
        return is_wanted and own.faults.keys() == {record.SPEED} and not own.is_out

    def _heals(self, own):
        return bool(own.faults.keys() - _FOR_AN_ADMIN - {record.SPEED}) or (
            own.claim and own.claim.work == "healing"
        )

    def _until(self, holds, complaint):
        for _ in range(100):
            if holds():
                return
            self.clock.advance(30)
            self.watcher.after_each_step()
        raise AssertionError(f"{complaint}: {self.scheduler.reasons()}, {self._records()}")


def _copied(fields):
    return {
        name: copy.copy(value) if isinstance(value, dict | set | list) else value
        for name, value in fields.items()
    }
