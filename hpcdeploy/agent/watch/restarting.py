"""Where one run of a job ends and the next begins, in the record and in the log."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from hpcdeploy.agent.schedulers.interface import Cause
from hpcdeploy.agent.watch import control, record
from hpcdeploy.agent.watch.output import own_log, say, size_of
from hpcdeploy.agent.watch.record import Record, Run
from hpcdeploy.base.hostlist import brief, expand

AGAIN = "so the job starts again."


def node_died(hosts: Sequence[str]) -> Cause:
    remedy = "It is not your job's doing. With --requeue it starts again within a minute."
    return Cause("node", f"because {brief(hosts)} stopped answering", remedy, host=hosts[0])


def after_saving(cause: Cause, code: int | None) -> Cause:
    """Many programs that have saved exit with a code, so a code alone does not stop the restart."""
    if not code:
        return cause
    doubt = "a rank then ended with an error, so it may not have saved"
    return replace(cause, because=f"{cause.because} ({doubt})")


def note(log: str | None, runs: Record, cause: Cause, again: bool, own_output: bool = True) -> None:
    """In the record and in the log."""
    run = runs.runs[-1]
    run.ending = cause
    run.ended = run.seen = time.time()
    record.write(log, runs)
    what = cause.because.removeprefix("because ")
    say(f"{what}, {AGAIN}" if again else f"{what}.", None if own_output else log)


class ThisRun:
    """The run that this batch script begins."""

    def __init__(self) -> None:
        self.job = os.environ["SLURM_JOB_ID"]
        hosts = os.environ["SLURM_JOB_NODELIST"]
        self.hosts = expand(hosts)
        self.log = own_log()
        self.record = record.read(self.log, self.job)
        number = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        runs = self.record.runs = [run for run in self.record.runs if run.number < number]
        before = (runs[-1].ending or self._ending_of(runs[-1])) if runs else None
        # A run whose first node died could not count the restarts itself.
        why_not = before and before.cause == "node" and self.record.why_not_again()
        if before:
            runs[-1].ending = before
        if number:
            say(
                f"restart {number}, on {brief(self.hosts)}{f', {before.because}' if before else ''}."
            )
        now = time.time()
        self.run = Run(number, hosts, now, size_of(self.log), now)
        runs.append(self.run)
        if before and why_not:
            self.run.code = 1
            because = f"{before.because}, and {why_not}"
            note(self.log, self.record, replace(before, because=because, remedy=""), again=False)
        self.keep()

    def _ending_of(self, run: Run) -> Cause:
        now = control.job_state(self.job)
        lost, _ = control.lost_and_suspected(now.comment if now else "", expand(run.hosts))
        if lost:
            return node_died(lost)
        because = "because Slurm put it back in the queue, as it does when a node fails"
        return Cause("requeued", f"{because} (it ran on {run.hosts})", "")

    def keep(self) -> None:
        self.run.seen = time.time()
        record.write(self.log, self.record)
