"""What Slurm runs on a node, told from its processes, so that no controller has to answer."""

from __future__ import annotations

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent.probe.question import Question

_TITLE = re.compile(rb"slurmstepd: \[(\d+)\.(\w+)")


@dataclass(frozen=True)
class JobStep:
    job: int
    age_seconds: float
    # A step whose tasks have ended stays until a controller has taken its report.
    has_tasks: bool


@dataclass(frozen=True)
class ReadSteps(Question[list[JobStep]]):
    proc: str = "/proc"
    # Any user can give a process the name of Slurm's.
    uid: int = 0

    def answer(self) -> list[JobStep]:
        parents = set()
        found = []
        for process in Path(self.proc).glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                name, _, rest = (process / "stat").read_bytes().rpartition(b")")
                fields = rest.split()
                if fields[0] != b"Z":
                    parents.add(fields[1].decode())
                if name.endswith(b"(slurmstepd") and self._real_uid(process) == self.uid:
                    title = _TITLE.match((process / "cmdline").read_bytes())
                    started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
                    found += [(process.name, title, started)] if title else []
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        # The extern step only holds the job's place, with a task that never ends.
        return [
            JobStep(int(title[1]), now - started, pid in parents and title[2] != b"extern")
            for pid, title, started in found
        ]

    @staticmethod
    def _real_uid(process: Path) -> int:
        return int((process / "status").read_bytes().partition(b"\nUid:")[2].split()[0])
