"""The health check that Slurm runs on each node: at intervals, and before and after each job.

It reports, and the controller decides. Only a fault that breaks jobs needs no decision, so for that
the node drains itself at once, and does so even while the healer is down.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from hpcdeploy.agent.healing import reasons, reports
from hpcdeploy.agent.healing.case import breaks_jobs
from hpcdeploy.agent.healing.examiner import Examiner, LoadTest, Seen
from hpcdeploy.agent.healing.machine import ThisHost
from hpcdeploy.agent.healing.observations import NodeReport, faults_of, passes_of
from hpcdeploy.agent.healing.reasons import NO_SLURMD
from hpcdeploy.agent.healing.record import Fault, Load
from hpcdeploy.agent.healing.rules import HEALTH_CHECK
from hpcdeploy.agent.health import local
from hpcdeploy.agent.health.expected import Expected
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.health.verdict import remembered
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import Node, SchedulerError
from hpcdeploy.agent.schedulers.slurm import Slurm, read_nodes
from hpcdeploy.agent.watch import health

# Slurm also runs the check as slurmd starts, when mounts and the NVSwitch fabric may still be
# coming up. What fails then is not held against the node, and is soon checked again.
BOOTING_SECONDS = 300
_AGAIN_SECONDS = 20
# Longer than a restart of slurmd takes.
_RESTART_SECONDS = 10
# After a job, shared answers that are older are renewed in the background.
_FRESH_SECONDS = 60
# A shutdown that takes longer has failed.
_SHUTDOWN_SECONDS = 1800
# Any job can cast suspicion on its node, and so have it load-tested, but only this often.
_SUSPICION_SECONDS = 3600
_LOCK = "/run/hpcdeploy-health.lock"


@dataclass(frozen=True)
class Settings:
    # The same for all nodes of which the cluster file expects the same.
    kind: str
    interval: int
    # The file that keeps what the node has learnt of itself.
    memory: str


@dataclass
class _Memory:
    last: NodeReport
    ever_passed: list[str]
    # When it took the order to reboot.
    rebooting: float = 0


def main(
    settings: Settings, expected: Expected, load_test: LoadTest | None, arguments: Sequence[str]
) -> int:
    """Run by hand, without Slurm's variables, it only prints, and exits 1 on a failure."""
    examiner = Examiner(expected, load_test)
    check = HealthCheck(os.environ.get("SLURMD_NODENAME", ""), settings, examiner, ThisHost())
    if check.name:
        exit_codes = (
            os.environ.get(f"SLURM_JOB_{key}", "0") for key in ("EXIT_CODE", "DERIVED_EC")
        )
        return check.run(arguments[0] if arguments else "", set(exit_codes) != {"0"})
    results = local.examine(expected, check.recall().last.had).results
    for result in results:
        print(result.status.upper(), result.id, result.message)
    return int(any(result.status == "fail" for result in results))


class HealthCheck:
    def __init__(self, name: str, settings: Settings, examiner: Examiner, host: ThisHost) -> None:
        self.name = name
        self._settings = settings
        self._examiner = examiner
        self._host = host
        self._breaks_jobs = False

    def run(self, occasion: str, job_failed: bool = False) -> int:
        """It exits 1 only to refuse a job, which Slurm then puts back in the queue."""
        try:
            if occasion in ("before-job", "after-job"):
                self._around_job(occasion == "after-job", job_failed)
            elif occasion == "without-slurmd":
                self._host.sleep(_RESTART_SECONDS)
                if not self._host.is_active("slurmd"):
                    self._check(by_slurmd=False)
            elif occasion == "load-test":
                self._check(by_slurmd=False, load=self._examiner.load())
            elif occasion == "for-job":
                self._check(by_slurmd=False, suspected=self._host.job_request() == health.SUSPECT)
            elif occasion == "accept":
                self._accept()
            elif not self._obey():
                self._check(by_slurmd=not occasion)
        except SchedulerError as error:
            self._host.log(f"The health check cannot tell the controller: {error}")
        except Exception:
            # A prolog that failed for a mistake of ours would drain every node.
            self._host.log(traceback.format_exc())
        return int(self._breaks_jobs and occasion == "before-job")

    def _around_job(self, is_after: bool, job_failed: bool) -> None:
        """A node on which nothing has changed asks the controller nothing."""
        last = self.recall().last
        if not last.at or job_failed or breaks_jobs(last.failed):
            self._check()
            return
        began = self._host.now()
        seen = self._examiner.examine(last.had, 1.5 * self._settings.interval)
        failing = {(fault.check, fault.harm) for fault in faults_of(seen.verdicts.values())}
        known = {(fault.check, fault.harm) for fault in last.failed}
        doubted = {fault.check for fault in last.failed if fault.harm is Harm.UNSURE}
        doubted.intersection_update(last.never_passed)
        if any(check not in doubted for check, _ in failing ^ known):
            self._check(done=None if seen.age else (began, seen))
        elif is_after and seen.age > _FRESH_SECONDS:
            self._later("now", 0)

    def _check(
        self,
        by_slurmd: bool = True,
        load: Load | None = None,
        done: tuple[float, Seen] | None = None,
        suspected: bool = False,
    ) -> None:
        host = self._host
        memory = self.recall(or_reported=True)
        began, seen = done or (host.now(), self._examiner.examine(memory.last.had))
        is_booting = host.uptime() < BOOTING_SECONDS
        failed = faults_of(seen.verdicts.values(), excused=is_booting)
        passed = passes_of(seen.verdicts.values())
        judged = {*passed, *(fault.check for fault in failed), NO_SLURMD.check}
        # What could not be looked at is no better than it was.
        failed += tuple(
            fault for fault in breaks_jobs(memory.last.failed) if fault.check not in judged
        )
        never_passed = tuple(one.check for one in failed if one.check not in memory.ever_passed)
        failed = self._doubted(failed, never_passed)
        if not by_slurmd and not host.is_active("slurmd"):
            failed += (replace(NO_SLURMD, excused=is_booting),)
        self._breaks_jobs = bool(breaks_jobs(failed))
        with host.locked(_LOCK):
            meanwhile = self.recall()
            newest = meanwhile.last
            if self._is_rebooting(meanwhile):
                return
            if began < newest.at <= host.now() and not (load or suspected or self._breaks_jobs):
                # A check that began later has told already.
                return
            suspected = suspected and began - newest.suspected > _SUSPICION_SECONDS
            report = NodeReport(
                began,
                host.boot(),
                self._settings.kind,
                passed,
                failed,
                never_passed,
                remembered(memory.last.had, seen.verdicts),
                load or newest.load or memory.last.load,
                began if suspected else max(newest.suspected, memory.last.suspected),
                host.identity(),
            )
            self._keep(_Memory(report, sorted({*memory.ever_passed, *passed})))
            if failed and is_booting:
                self._later("now", _AGAIN_SECONDS)
            try:
                self._tell(report)
            finally:
                # Only now, so that a job which leaves does not find the node still in service.
                self._publish(report)

    def _publish(self, report: NodeReport) -> None:
        """For the jobs that run here."""
        found = (
            {
                "check": fault.check,
                "message": fault.message,
                "breaks_jobs": fault.harm is Harm.BREAKS_JOBS,
                "by_job": fault.cure is Cure.CLEANUP,
            }
            for fault in report.failed
        )
        with contextlib.suppress(OSError):
            self._host.publish(health.FAULTS, health.published(report.at, found))

    def _doubted(self, failed: Iterable[Fault], never_passed: Sequence[str]) -> tuple[Fault, ...]:
        """A check that no node of this kind has ever passed may be at fault itself."""
        unproven = set(never_passed)
        if unproven:
            try:
                others = reports.read(self._host.run(reports.listing()))
            except SchedulerError:
                return tuple(failed)
            for _, report, _ in others.values():
                if report and report.kind == self._settings.kind:
                    once_passed = {one.check for one in report.failed} - set(report.never_passed)
                    unproven -= once_passed.union(report.passed)
        return tuple(replace(f, harm=Harm.UNSURE) if f.check in unproven else f for f in failed)

    def _tell(self, report: NodeReport) -> None:
        try:
            self._host.run(reports.writing(self.name, reports.Extra(self._extra().foreign, report)))
        finally:
            if (breaking := breaks_jobs(report.failed)) and not self._node().reason:
                for command in Slurm().drain([self.name], reasons.of_fault(breaking[0])):
                    self._host.run(command)

    def _obey(self) -> bool:
        """Whether the node is rebooting."""
        with contextlib.suppress(SchedulerError):
            _, report, order = self._extra()
            if not (order and report and report.boot == self._host.boot() and self._node().parked):
                return False
            if order == "load-test":
                self._later("load-test", 0)
            elif order == "reboot":
                with self._host.locked(_LOCK):
                    self._keep(replace(self.recall(), rebooting=self._host.now()))
                self._host.run(Run("systemctl reboot"))
                return True
        return False

    def _is_rebooting(self, memory: _Memory) -> bool:
        is_recent = self._host.now() - memory.rebooting < _SHUTDOWN_SECONDS
        return bool(memory.rebooting) and is_recent and memory.last.boot == self._host.boot()

    def _accept(self) -> None:
        """An admin takes the node as it is now."""
        memory = self.recall(or_reported=True)
        had = memory.last.had
        had = remembered(had, self._examiner.examine(had).verdicts, accept=True)
        with self._host.locked(_LOCK):
            self._keep(replace(memory, last=replace(memory.last, had=had, failed=())))

    def _later(self, occasion: str, seconds: int) -> None:
        """As a unit of its own, since Slurm ends a check after 60 s."""
        words = [
            *("systemd-run", "--quiet", "--collect", "--no-block"),
            f"--setenv=SLURMD_NODENAME={self.name}",
            *(
                (f"--on-active={seconds}", "--timer-property=AccuracySec=1")
                if seconds
                else (f"--unit=hpcdeploy-health-{occasion}",)
            ),
        ]
        # It is refused while one of that name runs.
        with contextlib.suppress(SchedulerError):
            self._host.run(Run(shlex.join([*words, HEALTH_CHECK, occasion])))

    def recall(self, or_reported: bool = False) -> _Memory:
        """With `or_reported`, a node that was reinstalled goes on from its last report."""
        kind = self._settings.kind
        memory = _Memory(NodeReport(0, "", kind), [])
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, SchedulerError):
            if text := self._host.read(self._settings.memory):
                stored = json.loads(text)
                last = reports.read_report(stored["last"])
                memory = _Memory(last, stored["ever_passed"], stored["rebooting"])
            elif or_reported and (reported := self._extra().report):
                memory = _Memory(reported, list(reported.passed))
        if memory.last.kind == kind:
            return memory
        # The cluster file has changed, and with it what is right. What failed has yet to pass.
        had = {fault.check: "" for fault in memory.last.failed}
        return _Memory(NodeReport(0, memory.last.boot, kind, had=had, load=memory.last.load), [])

    def _keep(self, memory: _Memory) -> None:
        text = json.dumps({**vars(memory), "last": reports.stored_report(memory.last)})
        # The fault may be that the disk is full.
        with contextlib.suppress(OSError):
            self._host.write(self._settings.memory, text, durable=False)

    def _node(self) -> Node:
        listed = self._host.run(Run(f"{Slurm.nodes.script} --nodes {shlex.quote(self.name)}", 10))
        if not (node := read_nodes(listed).get(self.name)):
            raise SchedulerError(f"{self.name} is in no partition")
        return node

    def _extra(self) -> reports.Extra:
        listed = reports.read(self._host.run(reports.listing(self.name)))
        return listed.get(self.name, reports.Extra())
