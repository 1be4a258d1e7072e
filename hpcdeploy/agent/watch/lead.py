"""Takes the place of a job's batch script: it starts the ranks, and watches over them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hpcdeploy.agent.jobs import errors
from hpcdeploy.agent.jobs.ranks import exit_code
from hpcdeploy.agent.schedulers.interface import Cause
from hpcdeploy.agent.watch import control, hangs, record, restarting
from hpcdeploy.agent.watch.channel import Message
from hpcdeploy.agent.watch.diagnosis import Diagnosis, diagnose
from hpcdeploy.agent.watch.nodes import Nodes
from hpcdeploy.agent.watch.output import Output, own_log, say, size_of
from hpcdeploy.agent.watch.processes import Family
from hpcdeploy.agent.watch.record import Run
from hpcdeploy.agent.watch.totals import Totals
from hpcdeploy.base.durations import spoken
from hpcdeploy.base.hostlist import brief, expand

_TICK = 0.2
_RECORD_SECONDS = 30
# For the job to be queued again before Slurm ends it.
_LAST_SECONDS = 10
_CHECK_SECONDS = 50
_END_SECONDS = 4
# A job that prints is looked at for a slow rank after the first, and then at the second interval.
_FIRST_LOOK_SECONDS = 600
_LOOK_SECONDS = 3600


@dataclass(frozen=True)
class Orders:
    # The seconds that the ranks have to save. None if they are not asked to.
    grace: int | None
    requeue: bool
    # After this much silence, a hang ends the run.
    stall: int | None
    # Whether each rank must be one process, and not start a launcher.
    no_launcher: bool
    quiet_seconds: int
    idle_seconds: int


@dataclass(frozen=True)
class _Ending:
    cause: Cause
    # Whether another run may go better.
    curable: bool = True
    lost: Sequence[str] = ()


class _Lead:
    def __init__(
        self, program: str, orders: Orders, ranks: subprocess.Popen[bytes], signals: list[int]
    ) -> None:
        self._program = program
        self._orders = orders
        self._ranks = ranks
        self._signals = signals
        self._job = os.environ["SLURM_JOB_ID"]
        self._hosts = expand(os.environ["SLURM_JOB_NODELIST"])
        self._log = own_log()
        self._record = record.read(self._log, self._job)
        self._run = self._begin_run()
        self._output = Output(self._log, self._run, self._record.runs[:-1])
        self._totals = Totals(self._run)
        beat = {"log": self._log, "run": self._run.number, "requeue": orders.requeue}
        self._nodes = Nodes(program, self._job, self._hosts, beat)
        # The latest of each kind of message, by host.
        self._said: dict[str, dict[str, Message]] = {}
        self._looking: threading.Thread | None = None
        self._diagnosis: Diagnosis | None = None
        self._looked = self._run.began + _FIRST_LOOK_SECONDS - _LOOK_SECONDS
        self._told: set[object] = set()
        self._idle = 0
        self._again = False

    def _begin_run(self) -> Run:
        number = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        runs = self._record.runs = [run for run in self._record.runs if run.number < number]
        if runs and not runs[-1].ending:
            because = "because Slurm put it back in the queue, as it does when a node fails"
            runs[-1].ending = Cause("requeued", f"{because} (it ran on {runs[-1].hosts})", "")
        if number:
            why = f", {runs[-1].ending.because}" if runs and runs[-1].ending else ""
            say(f"restart {number}, on {brief(self._hosts)}{why}.")
        now = time.time()
        runs.append(Run(number, os.environ["SLURM_JOB_NODELIST"], now, size_of(self._log), now))
        record.write(self._log, self._record)
        return runs[-1]

    def watch(self) -> int:
        """Gives the job's exit code."""
        if self._run.number:
            control.mark(self._job, "")
        ending = None
        while not ending and self._ranks.poll() is None and signal.SIGTERM not in self._signals:
            self._listen()
            self._mind_idle_gpus()
            ending = self._lost() or self._fault("faults") or self._nested() or self._hang()
            if not ending and signal.SIGUSR1 in self._signals:
                self._signals.remove(signal.SIGUSR1)
                ending = self._let_save()
        self._listen(0)
        if not ending and (self._ranks.poll() or signal.SIGTERM in self._signals):
            ending = self._by_slurm() or self._behind_failure()
        code = self._end(ending) if ending else exit_code(self._ranks.wait())
        if signal.SIGTERM not in self._signals and not self._again:
            self._run.code = code
        self._keep()
        self._nodes.close()
        return code

    def _keep(self) -> None:
        self._run.seen = time.time()
        record.write(self._log, self._record)

    def _listen(self, seconds: float = _TICK) -> None:
        for host, message in self._nodes.receive(seconds):
            if self._run.ending and self._run.ending.host == host:
                self._run.ending = None
                say(f"{host} answers again.")
                self._keep()
            if "reading" in message:
                self._totals.add(host, message["reading"], time.time())
            for kind in message:
                self._said.setdefault(kind, {})[host] = message
        had_output = self._run.last_output
        self._output.read(now := time.time())
        if now - self._run.seen > _RECORD_SECONDS or (self._run.last_output and not had_output):
            self._keep()

    def _ask(self, what: str, answer: str) -> Callable[[], bool]:
        """Gives a test of whether all hosts have answered."""
        self._said[answer] = {}
        self._nodes.tell({"do": what})
        return lambda: len(self._said[answer]) == len(self._hosts)

    def _once(self, key: object, text: str) -> None:
        if key not in self._told:
            self._told.add(key)
            say(text)

    def _lost(self) -> _Ending | None:
        if not (dead := self._nodes.dead()):
            return None
        cause = restarting.node_died(dead)
        if self._orders.requeue or self._ranks.poll() is not None:
            return _Ending(cause, lost=dead)
        # The host may come back before Slurm gives it up.
        if not self._run.ending:
            restarting.note(self._log, self._record, cause, again=False)
        return None

    def _fault(self, kind: str) -> _Ending | None:
        """Without --requeue, a job on a faulty node goes on for as long as it can."""
        for host, message in self._said.get(kind, {}).items():
            for fault in message[kind]:
                found = f"{host}: {fault['check']}: {fault['message'].rstrip('.')}"
                if fault["by_job"]:
                    continue
                if not fault["breaks_jobs"]:
                    if fault["check"] not in (one.split(": ")[1] for one in self._run.doubts):
                        self._run.doubts.append(found)
                elif self._orders.requeue or kind == "checked":
                    remedy = "It is not your job's doing. Submit it again."
                    because = f"because its node had a fault: {found}"
                    return _Ending(Cause("node", because, remedy, host=host))
                else:
                    self._once((host, fault["check"]), f"its node has a fault: {found}.")
        return None

    def _nested(self) -> _Ending | None:
        names = [
            name for one in self._said.get("launchers", {}).values() for name in one["launchers"]
        ]
        if len(names) > 1 and self._orders.no_launcher:
            return _Ending(errors.nested_launcher(names[0]), curable=False)
        return None

    def _silent(self) -> float:
        return time.time() - (self._run.last_output or self._run.began)

    def _look(self) -> None:
        stall = self._orders.stall
        self._diagnosis = diagnose(self._program, self._job, self._hosts, self._silent, stall)
        self._looked = time.time()

    def _hang(self) -> _Ending | None:
        limit = self._orders.stall or self._orders.quiet_seconds
        silent = self._silent()
        found, self._diagnosis = self._diagnosis, None
        if not found:
            # The longer a silence has proved harmless, the less often it is looked at.
            pause = min(silent / 4, _LOOK_SECONDS) if silent >= limit else _LOOK_SECONDS
            is_due = time.time() - self._looked >= pause
            if is_due and not (self._looking and self._looking.is_alive()):
                self._looking = threading.Thread(target=self._look, daemon=True)
                self._looking.start()
            return None
        cause = found.cause
        if cause.cause == "slow-rank" and (cause.cause, cause.rank) not in self._told:
            self._once((cause.cause, cause.rank), f"{cause.because}.")
            self._suspect(cause.host)
        if cause.cause != "hang" or silent < limit:
            return None
        if (silence := self._run.last_output) not in self._told:
            self._once(silence, f"the job has hung for {spoken(silent)}: {cause.because}.")
            self._save_stacks(found)
            self._suspect(cause.host)
        if not self._orders.stall:
            return None
        return _Ending(replace(cause, because=f"because it hung: {cause.because}", remedy=""))

    def _suspect(self, host: str | None) -> None:
        """With no host to blame, it is all of them."""
        self._nodes.tell({"do": "suspect", "on": host})

    def _save_stacks(self, found: Diagnosis) -> None:
        if self._log:
            path = f"{self._log.removesuffix('.log')}.stacks"
            with contextlib.suppress(OSError), open(path, "a", errors="replace") as file:
                file.write(f"{time.strftime('%F %T')}\n{hangs.stacks_text(found.ranks)}\n")
                say(f"the stacks of its ranks are in {path}.")

    def _mind_idle_gpus(self) -> None:
        hosts = self._totals.idle_gpus(self._orders.idle_seconds)
        if len(hosts) > self._idle:
            gpus = "1 GPU" if len(hosts) == 1 else f"{len(hosts)} GPUs"
            say(
                f"this job has left {gpus} idle for {spoken(self._orders.idle_seconds)}, on "
                f"{brief(set(hosts))}. Ask for fewer, or cancel it."
            )
        if len(hosts) != self._idle:
            self._idle = len(hosts)
            control.mark(self._job, f"{control.IDLE_GPUS}={len(hosts)}" if hosts else "")

    def _let_save(self) -> _Ending | None:
        if not self._orders.grace:
            return None
        now = control.job_state(self._job)
        preempted = bool(now and now.preempted)
        deadline = time.time() + self._orders.grace
        if now and now.end:
            deadline = min(deadline, now.end - _LAST_SECONDS)
        cause = self._preempted() if preempted else _TIME_IS_UP
        say(
            f"{cause.because.removeprefix('because ')}. The ranks get SIGUSR1, and "
            f"{max(deadline - time.time(), 0):.0f} s to save."
        )
        answered = self._ask("save", "asked")
        unheeded = False
        while self._ranks.poll() is None and time.time() < deadline:
            self._listen()
            unheeded = answered() and not any(one["asked"] for one in self._said["asked"].values())
            if unheeded and preempted:
                break
        has_finished = self._ranks.poll() is not None and unheeded
        if has_finished or signal.SIGTERM in self._signals:
            return None
        if not (self._orders.requeue or preempted):
            return None
        return _Ending(restarting.after_saving(cause, self._ranks.poll()))

    def _preempted(self) -> Cause:
        because = f"because it was preempted on {brief(self._hosts)}"
        return Cause("preempted", because, "Use --requeue with checkpoints.", host=self._hosts[0])

    def _by_slurm(self) -> _Ending | None:
        now = control.job_state(self._job)
        return _Ending(self._preempted()) if now and now.preempted else None

    def _behind_failure(self) -> _Ending | None:
        """A rank's error may be the first sign of a node's fault, so the nodes are checked now."""
        answered = self._ask("check", "checked")
        deadline = time.monotonic() + _CHECK_SECONDS
        while not answered() and self._nodes.answer and time.monotonic() < deadline:
            if signal.SIGTERM in self._signals:
                return None
            self._listen()
            if ending := self._lost():
                return ending
        if ending := self._fault("checked"):
            return ending
        for host, message in self._said["checked"].items():
            for fault in message["checked"]:
                if fault["by_job"]:
                    found = errors.full_disk(host, fault["message"], message["filled"])
                    return _Ending(found, curable=False)
        if self._orders.stall and not self._signals:
            cause = errors.in_log(1, errors.tail(self._log, self._run.offset))
            if cause.cause == "nccl-timeout":
                return _Ending(cause)
        return None

    def _end(self, ending: _Ending) -> int:
        cause = ending.cause
        self._run.ending = cause
        # Slurm may be ending the job already: then it is cancelled, or back in the queue.
        again = ending.curable and self._orders.requeue and signal.SIGTERM not in self._signals
        preempted = cause.cause == "preempted"
        if again and preempted:
            again = not control.cancels_preempted(os.environ["SLURM_JOB_PARTITION"])
        elif again and (why_not := self._record.why_not_again()):
            cause = replace(cause, because=f"{cause.because}, and {why_not}")
            again = False
        self._again = again
        restarting.note(self._log, self._record, cause, again)
        if cause.cause == "launcher":
            say(cause.remedy)
        own_code = self._ranks.poll()
        if own_code is None and signal.SIGTERM not in self._signals:
            self._nodes.tell({"do": "end"})
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ranks.wait(_END_SECONDS)
        if again and preempted and control.requeues_preempted():
            control.mark(self._job, f"{control.RESTART}=")
            return 1
        has_gpus = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
        suspect = cause.host if cause.cause == "hang" and has_gpus else None
        while again and not control.requeue(self._job, ending.lost, suspect) and self._still_runs():
            time.sleep(5)
        if again:
            self._await_slurm()
        elif signal.SIGTERM in self._signals:
            self._ranks.wait()
        return exit_code(own_code or 1)

    def _still_runs(self) -> bool:
        """Whether to ask again: only a controller that is away is waited for."""
        return signal.SIGTERM not in self._signals and not control.job_state(self._job)

    def _await_slurm(self) -> None:
        deadline = time.monotonic() + _LAST_SECONDS
        while signal.SIGTERM not in self._signals and time.monotonic() < deadline:
            time.sleep(_TICK)


_TIME_IS_UP = Cause("time", "because its time is up", "Give a longer --time, or save checkpoints.")


def main(program: str, orders: Orders, command: Sequence[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    ranks = subprocess.Popen(command)
    try:
        code = _Lead(program, orders, ranks, signals).watch()
    except Exception:
        # A mistake in the watching must not cost the job.
        say(f"this job is no longer watched.\n{traceback.format_exc()}")
        code = exit_code(ranks.wait())
    # An srun that is left waiting for a dead host would later cancel the next run's step, which
    # has the same number.
    for process in Family(pids=[os.getpid()]).members.values():
        if process.pid != os.getpid():
            process.send(signal.SIGKILL)
    if signal.SIGTERM in signals:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    return code
