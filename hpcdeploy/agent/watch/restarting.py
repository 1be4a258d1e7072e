"""Ends a run for a cause outside the program, and starts the job again if it may."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from hpcdeploy.agent.schedulers.interface import Cause
from hpcdeploy.agent.watch import record
from hpcdeploy.agent.watch.output import say
from hpcdeploy.agent.watch.record import Record
from hpcdeploy.base.hostlist import brief

AGAIN = "so the job starts again."


def node_died(hosts: Sequence[str]) -> Cause:
    remedy = "It is not your job's doing. With --requeue it starts again within a minute."
    return Cause("node", f"because {brief(hosts)} stopped answering", remedy, host=hosts[0])


def after_saving(cause: Cause, code: int | None) -> Cause:
    """Many programs that have saved exit with an error, so an error does not stop the restart."""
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
