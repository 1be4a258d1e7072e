"""When and where Slurm's jobs ran, and how they ended."""

from __future__ import annotations

import os
import subprocess
import time
from dataclasses import dataclass

from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.schedulers.slurm_listing import sacct_options, streamed_rows
from hpcdeploy.agent.schedulers.slurm_usage import amount, period_options

_FIELDS = ("JobID", "Account", "State", "Eligible", "Start", "End", "AllocTRES", "NodeList")


@dataclass(frozen=True)
class JobRun:
    """A job that was requeued has several. Times are seconds since the epoch."""

    job: str
    account: str
    state: str
    eligible: float
    start: float
    end: float
    gpus: int
    # Folded.
    nodes: str


@dataclass(frozen=True)
class ReadRuns(Question[list[JobRun]]):
    since: float
    until: float

    def time_limit(self) -> float:
        return 900.0

    def answer(self) -> list[JobRun]:
        command = ["sacct", "--allusers", "--allocations", "--duplicates", "--noheader"]
        command += [*period_options(self.since, self.until), *sacct_options(_FIELDS)]
        variables = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
        sacct = subprocess.run(command, capture_output=True, text=True, env=variables)
        if sacct.returncode:
            raise OSError(sacct.stderr.strip().partition("\n")[0])
        rows = streamed_rows(sacct.stdout.splitlines(keepends=True), len(_FIELDS))
        return [
            JobRun(
                job=job,
                account=account,
                # As "CANCELLED by 2001".
                state=state.partition(" ")[0],
                eligible=float(eligible if eligible.isdecimal() else start),
                start=float(start),
                end=float(end) if end.isdecimal() else max(time.time(), self.until),
                gpus=amount("gres/gpu", held) or 0,
                nodes=nodes,
            )
            for job, account, state, eligible, start, end, held, nodes in rows
            # A job that was cancelled while it waited may have a start, but held nothing.
            if start.isdecimal() and amount("cpu", held)
        ]
