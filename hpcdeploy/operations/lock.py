"""lock: writes the locks that are missing or stale."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.envs import locks
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source


@dataclass(frozen=True)
class LockRequest:
    source: Source
    update: bool = False
    check: bool = False


@dataclass(frozen=True, kw_only=True)
class Lock:
    name: str
    file: Path
    status: Literal["current", "written", "missing", "stale"]
    # A line for each package that changed.
    moves: tuple[str, ...] = ()


@dataclass
class LockResult(Outcome):
    locks: list[Lock] = field(default_factory=list)


def lock(request: LockRequest, listener: Listener) -> LockResult:
    result = LockResult()
    with result.catching():
        if request.update and request.check:
            message = "--update writes locks, and --check does not."
            raise BadInput(Problem("usage", message, "Give one of them."))
        cluster = request.source.load(result, listener)
        for name in locks.names(cluster):
            found = locks.inspect(cluster, name)
            if not request.check:
                found = locks.refresh(cluster, found, listener.say, request.update)
            result.add(found.warnings)
            if found.status in ("missing", "stale"):
                result.add([locks.out_of_date(cluster, found)])
            moves = tuple(locks.moves(found)) if found.status == "written" else ()
            result.locks.append(Lock(name=name, file=found.path, status=found.status, moves=moves))
    return result
