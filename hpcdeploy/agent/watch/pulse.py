"""A file beside a job's log, by which a host that is cut off shows that it lives, and learns that
the job has gone on without it.

Such a host may still reach the shared storage over another network. That is where two runs of one
job would do harm, and it is also the one place where they can hear of each other.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

from hpcdeploy.agent.watch import channel
from hpcdeploy.agent.watch.processes import Family, kill_children

BEAT_SECONDS = 2
# The latest run's number is at the start, and the last beat a page further on: a file server's
# client may write back a whole page.
_BEAT_OFFSET = 2**16
_WIDTH = 300


class Beat(NamedTuple):
    host: str
    at: float


def _path(log: str) -> str:
    return str(Path(log).with_name(f".{Path(log).name}.pulse"))


def reading(log: str) -> list[str]:
    """The command that prints the last beat."""
    place = [f"skip={_BEAT_OFFSET}", f"count={_WIDTH}", "iflag=skip_bytes,count_bytes,nonblock"]
    return ["dd", f"if={_path(log)}", *place, "status=none"]


def beat_in(text: bytes) -> Beat | None:
    with contextlib.suppress(ValueError):
        host, at = text.decode().split()
        return Beat(host, float(at))
    return None


class Pulse:
    def __init__(self, log: str | None, job: str, run: int) -> None:
        self._path = _path(log) if log else ""
        self._job = job
        self._run = run

    def take_over(self) -> None:
        """Returns when any earlier run that still beats has had the time to end itself."""
        last = None
        with contextlib.suppress(OSError):
            Path(self._path).touch()
            with open(self._path, "r+b", buffering=0) as file:
                last = beat_in(os.pread(file.fileno(), _WIDTH, _BEAT_OFFSET))
                file.write(f"{self._job} {self._run}".ljust(_WIDTH).encode())
        if last and time.time() - last.at < 2 * BEAT_SECONDS:
            time.sleep(BEAT_SECONDS + 1)

    def beat(self) -> bool:
        """False if a later run has begun. A file that is gone or cannot be read ends nothing."""
        # It is opened each time, since only then does NFS look for others' writes.
        with contextlib.suppress(OSError, ValueError), open(self._path, "r+b", buffering=0) as file:
            job, latest = file.read(_WIDTH).decode().split()
            if job == self._job and int(latest) > self._run:
                return False
            text = f"{channel.this_host()} {time.time():.1f}".ljust(_WIDTH)
            os.pwrite(file.fileno(), text.encode(), _BEAT_OFFSET)
        return True

    def end_run_here(self) -> None:
        """With no time to save, since that would overwrite the later run's checkpoints."""
        kill_children()
        for process in Family(self._job).members.values():
            if int(process.variables.get("SLURM_RESTART_COUNT", 0)) <= self._run:
                process.send(signal.SIGKILL)
        os._exit(1)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
