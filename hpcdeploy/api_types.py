"""What the functions of the Python API take and give."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from hpcdeploy.agent.health.result import Result as Check
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import Problem
from hpcdeploy.operations.changes import Change
from hpcdeploy.operations.lock import Lock
from hpcdeploy.operations.source import Source


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A valid cluster file, as it was when `load` read it."""

    name: str
    file: Path
    hosts: tuple[str, ...]
    partitions: Mapping[str, tuple[str, ...]]
    warnings: tuple[Problem, ...]
    _source: Source = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a function did and found. A field that does not apply to it is empty."""

    ok: bool
    problems: tuple[Problem, ...]
    locks: tuple[Lock, ...] = ()
    changes: tuple[Change, ...] = ()
    consequences: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    edits: tuple[str, ...] = ()
    unreachable: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    away: tuple[str, ...] = ()
    caught_up: tuple[str, ...] = ()
    not_applicable: Mapping[str, list[str]] = field(default_factory=dict, hash=False)
    # Its id in the history.
    entry: int | None = None
    restores: int | None = None
    not_undone: tuple[str, ...] = ()
    drained: tuple[str, ...] = ()
    folder: Path | None = None
    saved: Path | None = None
    markdown: str | None = None

    def __bool__(self) -> bool:
        return self.ok


def result_of(outcome: Outcome) -> Result:
    values: dict[str, Any] = {}
    for name in (own.name for own in fields(Result)):
        if (value := getattr(outcome, name, None)) is not None:
            values[name] = tuple(value) if isinstance(value, list) else value
    return Result(**values)
