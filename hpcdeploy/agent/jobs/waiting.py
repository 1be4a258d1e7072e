"""Waits for a job."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import IO

from hpcdeploy.agent.schedulers.interface import Runner, SchedulerError, Status

# A controller may be away for this long, as when a backup takes over.
_SILENCE_SECONDS = 600
_LONGEST_PAUSE = 15


def wait(runner: Runner, job: str, meanwhile: Callable[[Status], None]) -> Status:
    """The pause grows with the wait: a short job is soon seen to end, and a long one costs the
    scheduler little.
    """
    started = heard = asked = time.monotonic()
    status = Status("queued")
    while not status.over:
        time.sleep(0.2)
        if (now := time.monotonic()) - asked >= min((now - started) / 10, _LONGEST_PAUSE):
            asked = now
            try:
                status, heard = runner.poll(job), now
            except SchedulerError:
                if now - heard > _SILENCE_SECONDS:
                    raise
        meanwhile(status)
    return status


class Follower:
    """Copies what is new in a log.

    It opens the file each time, which is what makes NFS look again.
    """

    def __init__(self, path: str, output: IO[bytes]) -> None:
        self._path, self._output, self._offset = path, output, 0

    def catch_up(self) -> None:
        with contextlib.suppress(OSError), open(self._path, "rb") as log:
            log.seek(self._offset)
            while block := log.read(2**16):
                self._offset += len(block)
                self._output.write(block)
            self._output.flush()
