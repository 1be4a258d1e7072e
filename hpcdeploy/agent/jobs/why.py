"""Why a job waits or died, from the scheduler, the record of its runs, and its log."""

from __future__ import annotations

import re
from dataclasses import replace

from hpcdeploy.agent.jobs import errors
from hpcdeploy.agent.schedulers.interface import Cause, JobFacts, Status
from hpcdeploy.agent.watch.record import Record

# The checks whose faults are made by jobs.
_BY_JOBS = ("host.disk",)
_TOLD_TO_SAVE = "hpcdeploy: its time is up. The ranks get SIGUSR1"
_MAY_BE_UNFINISHED = (
    "Its time was up and it was told to save, so it may be unfinished. "
    "With --requeue, a job that saves starts again."
)
RUNNING = Cause("running", "", "")


def explain(status: Status, facts: JobFacts, log: str, record: Record | None = None) -> Cause:
    """Of a running job, it gives only what is known without a look at its ranks."""
    run = record.runs[-1] if record and record.runs else None
    # A later run may have begun and ended before anything was recorded of it.
    is_current = run is not None and run.number >= facts.restarts
    ending = run.ending if run else None
    if status.state == "queued":
        said = f"in the queue: {status.detail}" if status.detail else "in the queue"
        waiting = facts.cause or Cause("queued", said, "Wait.")
        if not (before := ending or facts.requeued):
            return waiting
        remedy = f"It now waits {waiting.because}. {waiting.remedy}"
        return replace(before, because=f"to start again, {before.because}", remedy=remedy)
    if status.state == "running":
        return (ending if is_current else None) or facts.cause or RUNNING
    if status.code == 0:
        return Cause("none", "", _MAY_BE_UNFINISHED if _TOLD_TO_SAVE in log else "")
    if facts.cause and facts.cause.cause in ("cancelled", "dependency"):
        return facts.cause
    if ending and is_current:
        return ending
    if facts.node_fault and not (facts.cause and facts.cause.cause == "preempted"):
        return _node_fault(facts.node_fault)
    if facts.cause:
        return facts.cause
    if re.search("over its time|walltime", status.detail):
        return Cause("time", "because it reached its time limit", "Give a longer --time.")
    cause = errors.in_log(status.code or 1, log)
    if run and run.doubts:
        meanwhile = "".join(f"\n    {doubt}" for doubt in run.doubts)
        return replace(cause, remedy=f"{cause.remedy}\nIts node had a fault meanwhile:{meanwhile}")
    return cause


def _node_fault(fault: str) -> Cause:
    host, check, message = [*fault.split(": ", 2), "", ""][:3]
    if check in _BY_JOBS:
        return errors.full_disk(host, message)
    because = f"while its node had a fault: {fault.rstrip('.')}"
    return Cause("node", because, "It is not your job's doing. Submit it again.", host=host)


def sentence(job: str, status: Status, cause: Cause) -> str:
    if cause.cause == "none":
        return f"Job {job} ended well."
    if status.state != "running":
        return f"Job {job} {'waits' if status.state == 'queued' else 'died'} {cause.because}."
    if cause.because.startswith("because "):
        return f"Job {job} has stopped, {cause.because}."
    verb = {"hang": "hangs", "slow-rank": "is slowed"}.get(cause.cause, "is running")
    return f"Job {job} {verb}{f': {cause.because}' if cause.because else ''}."
