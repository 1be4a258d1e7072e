"""What is kept of a job's runs, in a hidden file beside its log. It outlasts Slurm's memory."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from hpcdeploy.agent.schedulers.interface import Cause
from hpcdeploy.base.problems import newer_format

FORMAT = 1
_FRUITLESS_RESTARTS = 3
_MOST_RESTARTS = 100
_AT_ONCE_SECONDS = 2


@dataclass
class Usage:
    cpu_seconds: float = 0
    # What the job's CPUs could have given in the time that was measured.
    cpu_capacity: float = 0
    # The most on one host, and on one GPU, in bytes.
    memory: int = 0
    gpu_memory: int = 0
    # The sum of all readings of a GPU's use, each from 0 to 1, and their number.
    gpu_use: float = 0
    gpu_readings: int = 0


@dataclass
class Run:
    """Times are in seconds since 1970. A step is the counters in a line, as epoch and step."""

    number: int
    hosts: str
    began: float
    # Where its part of the log begins.
    offset: int
    seen: float = 0
    last_output: float | None = None
    first_step: list[int] | None = None
    last_step: list[int] | None = None
    # When it had got as far as the run before it.
    caught_up: float | None = None
    # Whether its ranks have written to a file since their first output.
    wrote: bool = False
    # Why it ended, if that was not the program's doing.
    ending: Cause | None = None
    ended: float | None = None
    # Of the job, if this run ended it by itself.
    code: int | None = None
    # What the health check found on its hosts, and was not sure to break jobs.
    doubts: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)

    def got_further_than(self, before: list[Run]) -> bool:
        counted = [run for run in before if run.last_step]
        if not self.last_step:
            return self.wrote and not counted
        if not counted:
            return True
        # It may begin from a new checkpoint, and fail again at the same step.
        return self.first_step != counted[-1].first_step or self.last_step > max(
            run.last_step or [] for run in counted
        )


@dataclass
class Record:
    job: str
    runs: list[Run] = field(default_factory=list)

    @property
    def restarts(self) -> int:
        return self.runs[-1].number if self.runs else 0

    def why_not_again(self) -> str | None:
        """Being preempted is never held against a job."""
        if self.restarts >= _MOST_RESTARTS:
            return f"it has been restarted {_MOST_RESTARTS} times"
        fruitless = 0
        for index, run in enumerate(self.runs):
            if not index or run.got_further_than(self.runs[:index]):
                fruitless = 0
            elif not run.ending or run.ending.cause != "preempted":
                fruitless += 1
        if fruitless >= _FRUITLESS_RESTARTS:
            return f"{fruitless} restarts have brought no progress"
        return None

    def lost_seconds(self, now: float | None) -> float:
        """From the last sign of work in a run, until a later run has got as far. `now` is for a job
        that goes on.
        """
        lost = 0.0
        since: float | None = None
        for run in self.runs:
            if since is not None and run.caught_up:
                lost += run.caught_up - since
                since = None
            if since is None and (run.ending or run is not self.runs[-1]):
                since = _last_work(run)
        if since is not None:
            lost += (now or self.runs[-1].seen) - since
        return max(lost, 0)


def _last_work(run: Run) -> float:
    hung = run.ending is not None and run.ending.cause == "hang"
    printed = run.last_output and run.last_output > run.began + _AT_ONCE_SECONDS
    if run.last_output and (hung or run.last_step) and printed:
        return run.last_output
    return run.began if hung else run.ended or run.seen


def _path(log: str) -> Path:
    return Path(log).with_name(f".{Path(log).name}.json")


def _known(kind: Any, row: dict[str, Any]) -> Any:
    """A later version may add keys within the format."""
    return kind(**{one.name: row[one.name] for one in fields(kind) if one.name in row})


def read(log: str | None, job: str) -> Record:
    """It has no runs for a job that nothing watched."""
    if not log:
        return Record(job)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(_path(log).read_bytes())
        if stored["format"] != FORMAT:
            raise newer_format("The job's record", stored["format"], str(_path(log)))
        runs = [
            {
                **run,
                "ending": run["ending"] and _known(Cause, run["ending"]),
                "usage": _known(Usage, run["usage"]),
            }
            for run in stored["runs"]
        ]
        if stored["job"] == job:
            return Record(job, [_known(Run, run) for run in runs])
    return Record(job)


def write(log: str | None, record: Record) -> None:
    """A full disk must not end the job."""
    if log:
        partial = f"{_path(log)}.{os.uname().nodename}"
        with contextlib.suppress(OSError):
            Path(partial).write_text(json.dumps({"format": FORMAT, **asdict(record)}))
            os.replace(partial, _path(log))
