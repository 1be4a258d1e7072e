"""What happened to nodes. The controller keeps it in one file, an event a line."""

from __future__ import annotations

import calendar
import contextlib
import fcntl
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from hpcdeploy.agent.probe.question import Question

FILE = "node-events.jsonl"
# Beyond this the older half goes.
MAX_BYTES = 4 * 2**20
# In `by`, where no person acted.
HEALER = "health check"


@dataclass(frozen=True)
class Event:
    time: str
    host: str
    # failed, passed, waived, held, drained, released, resumed, behind, rebooted, updated, switched,
    # cycled or spared. A later release may write others.
    event: str
    check: str | None
    by: str
    message: str
    # What a node was drained for: fault, claim or hold.
    cause: str | None = None
    # The name that the faults of one incident share, once it is known.
    incident: str | None = None


_KEYS = [field.name for field in fields(Event)]
_TIME = "%Y-%m-%dT%H:%M:%SZ"


def timestamp(seconds: float | None = None) -> str:
    return time.strftime(_TIME, time.gmtime(seconds))


def epoch(text: str) -> float:
    return calendar.timegm(time.strptime(text, _TIME))


def read(folder: str) -> list[Event]:
    """Oldest first. A line that a crash cut short is passed over."""
    events = []
    with contextlib.suppress(FileNotFoundError), open(Path(folder, FILE), "rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):
                stored = json.loads(line)
                events.append(Event(**{key: stored[key] for key in _KEYS if key in stored}))
    return events


def append(folder: str, events: Sequence[Event]) -> None:
    path = Path(folder, FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w", opener=private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open(path, "ab+", opener=private) as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")
            file.writelines(f"{json.dumps(vars(event))}\n".encode() for event in events)
        if path.stat().st_size > MAX_BYTES:
            with open(path.with_suffix(".new"), "wb", opener=private) as new:
                new.write(path.read_bytes()[-MAX_BYTES // 2 :].partition(b"\n")[2])
            path.with_suffix(".new").replace(path)


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@dataclass(frozen=True)
class ReadEvents(Question[list[Event]]):
    folder: str

    def answer(self) -> list[Event]:
        return read(self.folder)


@dataclass(frozen=True)
class RecordEvents(Question[None]):
    folder: str
    events: tuple[Event, ...]

    def answer(self) -> None:
        append(self.folder, self.events)
