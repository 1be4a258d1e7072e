"""A job's log, as a sign of its progress."""

from __future__ import annotations

import contextlib
import os
import re
import textwrap

from hpcdeploy.agent.watch.record import Run

_READ_BYTES = 2**16
_NOT_THE_PROGRAMS = re.compile(r"hpcdeploy: |srun: |slurmstepd|\[\S+\] error: ")
_COUNTER = r"(?i)(?<![a-z])(?:{})[\s\"':=#\[]{{0,4}}(\d{{1,15}})(?![\d]|\.\d)"
_EPOCH = re.compile(_COUNTER.format("epoch"))
_STEP = re.compile(_COUNTER.format("step|iter|iteration|batch|update"))
# A progress bar, as in `| 120/5000 [`.
_BAR = re.compile(r"\| *(\d{1,15})/\d+ \[")


def step_in(line: str) -> list[int] | None:
    """The epoch and the step, with 0 for one that is not there."""
    found = [_EPOCH.search(line), _STEP.search(line) or _BAR.search(line)]
    return [int(one[1]) if one else 0 for one in found] if any(found) else None


def say(text: str, log: str | None = None) -> None:
    """To the job's log. Only the lead has that as its own output."""
    first, *more = text.split("\n")
    lines = [first, *(part for line in more for part in textwrap.wrap(line, 110))]
    data = "".join(f"hpcdeploy: {line}\n" for line in lines).encode(errors="replace")
    with contextlib.suppress(OSError), open(log or os.dup(2), "ab") as file:
        file.write(data)


def own_log() -> str | None:
    """Of the batch script. None if that writes to no file."""
    path = os.path.realpath("/proc/self/fd/1")
    return path if os.path.isfile(path) else None


def size_of(log: str | None) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(log or "")
    return 0


class Output:
    """Notes in a run what its ranks have printed."""

    def __init__(self, log: str | None, run: Run, before: list[Run]) -> None:
        self._log = log
        self._run = run
        self._offset = run.offset
        self._to_reach = next((one.last_step for one in reversed(before) if one.last_step), None)

    def read(self, now: float) -> None:
        if (size := size_of(self._log)) == self._offset:
            return
        text = ""
        with contextlib.suppress(OSError), open(self._log or "", "rb") as file:
            start = max(min(self._offset, size), size - _READ_BYTES)
            file.seek(start)
            text = file.read(size - start).decode(errors="replace")
        self._offset = size
        if not (lines := [line for line in text.splitlines() if not _NOT_THE_PROGRAMS.match(line)]):
            return
        run = self._run
        run.last_output = now
        run.first_step = run.first_step or next(filter(None, map(step_in, lines)), None)
        run.last_step = next(filter(None, map(step_in, reversed(lines))), run.last_step)
        if not run.caught_up and (run.last_step or []) >= (self._to_reach or []):
            run.caught_up = now
