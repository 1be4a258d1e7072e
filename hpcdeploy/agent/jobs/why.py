"""Why a job waits or died, from what the scheduler knows and what the job's log says."""

from __future__ import annotations

import contextlib
import os
import re

from hpcdeploy.agent.schedulers.interface import Cause, JobFacts, Status

_TAIL_BYTES = 2**21
_LAST_LINES = 5
_FAILED = re.compile(r"hpcdeploy: rank (\d+) on (\S+) ended with exit code (\d+)")
# As torchrun says it of the ranks that it started.
_ROOT_CAUSE = re.compile(r"(?s)Root Cause.*?host +: (\S+).*?rank +: (\d+).*?exitcode +: (-?\d+)")
# In the order that they count: the timeout of some ranks follows from the death of another.
_SIGNS = (
    (
        r"CUDA out of memory|CUDA error: out of memory|RESOURCE_EXHAUSTED|ResourceExhaustedError",
        Cause(
            "cuda-memory", "because a GPU ran out of memory", "Use a smaller batch, or more GPUs."
        ),
    ),
    (
        r"oom[-_]kill|\bMemoryError|Cannot allocate memory|can't allocate memory|std::bad_alloc",
        Cause(
            "memory", "because it ran out of RAM", "Load less at a time, or ask for more memory."
        ),
    ),
    (
        r"Watchdog caught collective operation timeout|NCCL.*(?:timed out|watchdog.*timeout)",
        Cause(
            "nccl-timeout",
            "because a collective of NCCL timed out",
            "One rank hung or took another path through the code. Look at what each printed last.",
        ),
    ),
)


def tail(path: str | None) -> str:
    with contextlib.suppress(OSError), open(path or "", "rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        # Of its last run alone.
        return log.read().decode(errors="replace").rpartition("so the job starts again.")[2]
    return ""


def explain(status: Status, facts: JobFacts, log: str) -> Cause:
    if status.state == "queued":
        said = f"in the queue: {status.detail}" if status.detail else "in the queue"
        return facts.cause or Cause("queued", said, "Wait.")
    if status.state == "running" or status.code == 0:
        return Cause("none", "", "")
    if facts.cause and facts.cause.cause in ("cancelled", "dependency", "preempted"):
        return facts.cause
    if facts.node_fault:
        because = f"while its node had a fault: {facts.node_fault.rstrip('.')}"
        return Cause("node", because, "It is not your job's doing. Submit it again.")
    if facts.cause:
        return facts.cause
    if re.search("over its time|walltime", status.detail):
        return Cause("time", "because it reached its time limit", "Give a longer --time.")
    return _from_log(status, log)


def _from_log(status: Status, log: str) -> Cause:
    first = _FAILED.search(log)
    root = _ROOT_CAUSE.search(log)
    rank, host, code = (
        (root[2], root[1], root[3]) if root else first.groups() if first else ("", "", "")
    )
    for pattern, cause in _SIGNS:
        if re.search(pattern, log):
            where = f" (rank {rank} on {host} failed first)" if rank else ""
            return Cause(cause.cause, cause.because + where, cause.remedy)
    lines = [line for line in log[: first.start() if first else None].splitlines() if line.strip()]
    own = [line for line in lines if line.startswith(f"[rank{rank}]:")]
    last = "".join(f"\n    {line[:300]}" for line in (own or lines)[-_LAST_LINES:])
    remedy = f"Its last lines:{last}" if last else "It printed nothing."
    if rank:
        return Cause(
            "rank", f"because rank {rank} on {host} failed first, with exit code {code}", remedy
        )
    return Cause("exit", f"with exit code {status.code}", remedy)


def sentence(job: str, status: Status, cause: Cause) -> str:
    if cause.cause == "none":
        return f"Job {job} is running." if status.state == "running" else f"Job {job} ended well."
    return f"Job {job} {'waits' if status.state == 'queued' else 'died'} {cause.because}."
