"""Starts a host's upgrade as a unit of its own, and watches it.

The unit goes on if `apply` is killed or loses its connection, so neither leaves Slurm stopped.
"""

from __future__ import annotations

import os
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.slurm_upgrade.order import Progress, read_progress

UNIT = "hpcdeploy-slurm-upgrade"
_WATCH_SECONDS = 15


@dataclass(frozen=True)
class Sighting:
    running: bool
    progress: Progress | None


def _look(folder: str) -> Sighting:
    # In this order, so that a unit which has ended has also written its last.
    running = not Run(f"systemctl is-active -q {UNIT}").answer().code
    return Sighting(running, read_progress(folder))


@dataclass(frozen=True)
class Begin(Question[Sighting]):
    """Leaves a unit that runs already to itself."""

    # As the cluster file names it.
    host: str
    folder: str
    old: str
    new: str
    program: str
    # Whether an upgrade that is over is followed by another.
    anew: bool

    def time_limit(self) -> float:
        return 60.0

    def answer(self) -> Sighting:
        seen = _look(self.folder)
        last = seen.progress
        if seen.running or (last and last.is_over and not self.anew):
            return seen
        os.makedirs(self.folder, 0o700, exist_ok=True)
        if not last or last.is_over:
            progress = Progress(self.old, self.new)
            if last:
                progress.upgraded_at = last.upgraded_at
                progress.upgraded_from = last.upgraded_from
            progress.save(self.folder)
        program = Path(self.folder, "program.py")
        program.write_text(self.program, "utf-8")
        command = ["systemd-run", "--quiet", "--collect", f"--unit={UNIT}"]
        command.append(f"--setenv=HPCDEPLOY_HOST={self.host}")
        done = Run(shlex.join([*command, "/usr/bin/python3", "-I", str(program)])).answer()
        if done.code:
            raise OSError(done.gist())
        return _look(self.folder)


@dataclass(frozen=True)
class Watch(Question[Sighting]):
    """Answers once the phase is another or the unit has ended, or after a while."""

    folder: str
    phase: str

    def time_limit(self) -> float:
        return _WATCH_SECONDS + 45

    def answer(self) -> Sighting:
        deadline = time.monotonic() + _WATCH_SECONDS
        while True:
            seen = _look(self.folder)
            is_same = seen.running and seen.progress and seen.progress.phase == self.phase
            if not is_same or time.monotonic() > deadline:
                return seen
            time.sleep(0.5)
