"""Adds up what Slurm's jobs have used. It runs beside the database, since the list may be long."""

from __future__ import annotations

import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.schedulers.slurm_listing import sacct_options, streamed_rows

_FIELDS = ("JobIDRaw", "User", "Account", "Partition", "ElapsedRaw", "AllocTRES", "TRESUsageInTot")
BY = ("user", "account", "partition")


@dataclass(frozen=True)
class Usage:
    name: str
    jobs: int
    gpu_hours: float
    cpu_hours: float
    # Of the jobs for which Slurm measured the GPUs' use. None if there was none.
    idle_gpu_hours: float | None
    # The GPU hours of the other jobs.
    unmeasured_gpu_hours: float


@dataclass
class _Run:
    name: str
    job: str
    hours: float
    cpus: int
    gpus: int
    # In GPUs, of its busiest step.
    busy: float | None = None


def amount(resource: str, listed: str) -> int | None:
    found = re.search(rf"(?:^|,){resource}=(\d+)", listed)
    return int(found[1]) if found else None


def sums_gpus(version: str) -> bool:
    """Before 24.05.1, Slurm records the use of a step's last GPU alone."""
    return [int(part) for part in re.findall("[0-9]+", version)[:3]] >= [24, 5, 1]


def totals(rows: Iterable[Sequence[str]], by: str, summed: bool) -> list[Usage]:
    """A job's row is followed by those of its steps. One that was requeued comes again."""
    runs: dict[str, list[_Run]] = {}
    run = None
    for job, *names, seconds, held, used in rows:
        if "." not in job:
            cpus, gpus = (amount(resource, held) or 0 for resource in ("cpu", "gres/gpu"))
            run = _Run(names[BY.index(by)], job, int(seconds) / 3600, cpus, gpus)
            if cpus:
                runs.setdefault(run.name, []).append(run)
        elif run and (summed or run.gpus == 1):
            percent = amount("gres/gpuutil", used)
            if percent is not None:
                run.busy = max(run.busy or 0, percent / 100)
    found = []
    for name, own in runs.items():
        idle = [r.hours * max(r.gpus - r.busy, 0) for r in own if r.busy is not None and r.gpus]
        found.append(
            Usage(
                name,
                len({run.job for run in own}),
                round(sum(run.hours * run.gpus for run in own), 3),
                round(sum(run.hours * run.cpus for run in own), 3),
                round(sum(idle), 3) if idle else None,
                round(sum(run.hours * run.gpus for run in own if run.busy is None), 3),
            )
        )
    return sorted(found, key=lambda usage: (-usage.gpu_hours, -usage.cpu_hours, usage.name))


def period_options(since: float, until: float | None) -> list[str]:
    def local(seconds: float) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(max(seconds, 86400)))

    end = local(until) if until is not None and until < time.time() else "now"
    return [f"--starttime={local(since)}", f"--endtime={end}"]


@dataclass(frozen=True)
class ReadUsage(Question[list[Usage]]):
    since: float
    by: str
    until: float | None = None

    def time_limit(self) -> float:
        return 900.0

    def answer(self) -> list[Usage]:
        # --truncate counts only the part of a job that lies in the period.
        command = ["sacct", "--allusers", "--duplicates", "--truncate", "--noheader"]
        command += [*period_options(self.since, self.until), *sacct_options(_FIELDS)]
        version = subprocess.run(["sacct", "--version"], capture_output=True, text=True).stdout
        with tempfile.TemporaryFile("w+") as errors:
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, text=True
            ) as sacct:
                rows = streamed_rows(sacct.stdout or (), len(_FIELDS))
                found = totals(rows, self.by, sums_gpus(version))
            if sacct.returncode:
                errors.seek(0)
                raise OSError(errors.readline().strip())
        return found
