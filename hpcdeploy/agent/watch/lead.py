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
from hpcdeploy.agent.watch import control, restarting
from hpcdeploy.agent.watch.channel import Message
from hpcdeploy.agent.watch.lookout import Lookout
from hpcdeploy.agent.watch.nodes import Nodes
from hpcdeploy.agent.watch.output import Output, say, size_of
from hpcdeploy.agent.watch.processes import kill_children
from hpcdeploy.agent.watch.pulse import BEAT_SECONDS, Pulse
from hpcdeploy.agent.watch.restarting import ThisRun
from hpcdeploy.agent.watch.totals import Totals
from hpcdeploy.base.durations import spoken
from hpcdeploy.base.hostlist import brief

_TICK = 0.2
_RECORD_SECONDS = 30
# For the job to be queued again before Slurm ends it.
_LAST_SECONDS = 10
_CHECK_SECONDS = 50
_END_SECONDS = 4
_DYING_SECONDS = 4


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
        self,
        program: str,
        orders: Orders,
        this: ThisRun,
        ranks: subprocess.Popen[bytes],
        signals: list[int],
    ) -> None:
        self._orders = orders
        self._this = this
        self._ranks = ranks
        self._signals = signals
        self._job = this.job
        self._hosts = this.hosts
        self._log = this.log
        self._record = this.record
        self._run = this.run
        self._output = Output(self._log, self._run, self._record.runs[:-1])
        self._totals = Totals(self._run)
        beat = {"log": self._log, "run": self._run.number, "requeue": orders.requeue}
        self._nodes = Nodes(program, self._job, self._hosts, beat)
        self._lookout = Lookout(program, this, orders.stall, orders.quiet_seconds, self._suspect)
        # The latest of each kind of message, by host.
        self._said: dict[str, dict[str, Message]] = {}
        self._told: set[object] = set()
        self._idle = 0
        self._again = False

    def watch(self) -> int:
        """Gives the job's exit code."""
        if self._run.number or self._orders.requeue:
            control.mark(self._job, control.WATCHED if self._orders.requeue else "")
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
        self._this.keep()
        self._nodes.close()
        return code

    def _listen(self, seconds: float = _TICK) -> None:
        for host, message in self._nodes.receive(seconds):
            if self._run.ending and self._run.ending.host == host:
                self._run.ending = None
                say(f"{host} answers again.")
                self._this.keep()
            if "reading" in message:
                self._totals.add(host, message["reading"], time.time())
            for kind in message:
                self._said.setdefault(kind, {})[host] = message
        had_output = self._run.last_output
        self._output.read(now := time.time())
        if now - self._run.seen > _RECORD_SECONDS or (self._run.last_output and not had_output):
            self._this.keep()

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

    def _hang(self) -> _Ending | None:
        cause = self._lookout.hang()
        return _Ending(cause) if cause else None

    def _suspect(self, host: str | None) -> None:
        """With no host to blame, it is all of them."""
        self._nodes.tell({"do": "suspect", "on": host})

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
        offset = size_of(self._log)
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
        code = self._ranks.poll()
        if code and errors.is_the_programs(exit_code(code), log := errors.tail(self._log, offset)):
            return self._behind_failure() or self._failed_to_save(exit_code(code), log, preempted)
        return _Ending(restarting.after_saving(cause, code))

    def _failed_to_save(self, code: int, log: str, preempted: bool) -> _Ending:
        if preempted:
            # Slurm would start it again.
            control.scontrol("update", f"JobId={self._job}", "Requeue=0")
        error = errors.in_log(code, log)
        because = f"{error.because}, after it was told to save"
        return _Ending(replace(error, because=because), curable=False)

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
        if ending := self._dead_and_unheard() or self._fault("checked"):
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

    def _dead_and_unheard(self) -> _Ending | None:
        """srun gives up its whole step when one host resets its connection, even with --no-kill.
        So a dying host can end all watchers before it has been missed.
        """
        if not (unheard := [host for host in self._hosts if host not in self._said["checked"]]):
            return None
        # A host that is still going down refuses connections, as a live one does.
        time.sleep(_DYING_SECONDS)
        dead = control.dead_among(unheard)
        return _Ending(restarting.node_died(dead), lost=dead) if dead else None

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
        while again and not control.requeue(self._job, self._run.number, ending.lost, suspect):
            if not self._still_runs():
                break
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


def _beat(pulse: Pulse) -> None:
    """In a thread, since the lead waits long for a controller that it cannot reach."""
    while pulse.beat():
        time.sleep(BEAT_SECONDS)
    pulse.end_run_here()


def main(program: str, orders: Orders, command: Sequence[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    ranks = None
    try:
        this = ThisRun()
        pulse = Pulse(this.log, this.job, this.run.number)
        if orders.requeue:
            pulse.take_over()
            threading.Thread(target=_beat, args=[pulse], daemon=True).start()
        if this.run.code:
            return this.run.code
        ranks = subprocess.Popen(command)
        code = _Lead(program, orders, this, ranks, signals).watch()
        if this.run.code is not None:
            pulse.remove()
    except Exception:
        # A mistake in the watching must not cost the job.
        say(f"this job is no longer watched.\n{traceback.format_exc()}")
        code = exit_code((ranks or subprocess.Popen(command)).wait())
    kill_children()
    if signal.SIGTERM in signals:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    return code
