"""What happened to nodes. The controller keeps it in one file, an event a line."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from hpcdeploy.agent.probe.question import Question

FILE = "node-events.jsonl"
# Beyond this the older half goes.
MAX_BYTES = 4 * 2**20
# A node that has this many faults in a week is a repeat offender.
MOST_STRIKES = 3
_WEEK = 7 * 86400
# In `by`, where no person acted.
HEALER = "health check"
# In place of a check's id.
CRASH = "host.crash"


@dataclass(frozen=True)
class Event:
    time: str
    host: str
    # failed, drained, rebooted, resumed, held or updated. A later release may write others.
    event: str
    check: str | None
    by: str
    message: str


def timestamp(seconds: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def strikes(own: Sequence[Event], now: float) -> int:
    """How often a check or a crash took a node out: in the last week, and since a person last
    resumed it.
    """
    since = timestamp(now - _WEEK)
    count = 0
    for event in own:
        crashed = (event.event, event.check) == ("failed", CRASH)
        if event.event == "resumed" and event.by != HEALER:
            count = 0
        elif event.time >= since and (crashed or (event.event == "drained" and event.check)):
            count += 1
    return count


def offenders(events: Sequence[Event], now: float) -> dict[str, int]:
    """The repeat offenders, each with its number of faults."""
    by_host: dict[str, list[Event]] = {}
    for event in events:
        by_host.setdefault(event.host, []).append(event)
    counts = {host: strikes(own, now) for host, own in by_host.items()}
    return {host: count for host, count in counts.items() if count >= MOST_STRIKES}


def read(folder: str) -> list[Event]:
    """Oldest first. A line that a crash cut short is passed over."""
    events = []
    with contextlib.suppress(FileNotFoundError), open(Path(folder, FILE), "rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                stored = json.loads(line)
                events.append(Event(*(stored[field.name] for field in fields(Event))))
    return events


def append(folder: str, events: Sequence[Event]) -> None:
    path = Path(folder, FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w", opener=_private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lines = path.read_bytes().splitlines() if path.exists() else []
        lines += [json.dumps(asdict(event)).encode() for event in events]
        text = b"".join(line + b"\n" for line in lines)
        if len(text) > MAX_BYTES:
            text = text[-MAX_BYTES // 2 :].partition(b"\n")[2]
        with open(path.with_suffix(".new"), "wb", opener=_private) as new:
            new.write(text)
        path.with_suffix(".new").replace(path)


def _private(path: str, flags: int) -> int:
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


@dataclass(frozen=True)
class Offenders(Question[dict[str, int]]):
    folder: str

    def answer(self) -> dict[str, int]:
        return offenders(read(self.folder), time.time())
