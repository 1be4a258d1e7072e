"""Finds the checks, each of which is declared where it is written."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, get_args

from hpcdeploy.agent.health.result import Result
from hpcdeploy.checks.store.evidence import Level
from hpcdeploy.spec.scheduler_folders import FOLDERS, scheduler_modules

if TYPE_CHECKING:
    from hpcdeploy.checks.engine.survey import Fact, Survey

Judge = Callable[["Survey"], Iterable[Result]]
LEVELS: tuple[Level, ...] = get_args(Level)
# The first word of an id, in the order that they run. The groups that can find a host unfit for
# jobs come before those that start jobs.
GROUPS = ("host", "storage", "net", "site", "scheduler", "gpu", "env", "mpi", "nccl")


@dataclass(frozen=True)
class Check:
    id: str
    run: Judge
    facts: Sequence["Fact[Any]"]
    level: Level
    unit: str | None
    early: bool
    # The `scheduler.kind` that it is for, if it is in that one's folder.
    scheduler: str | None = None

    @property
    def group(self) -> str:
        return self.id.partition(".")[0]


_declared: dict[str, Check] = {}


def check(
    check_id: str,
    *,
    facts: Sequence["Fact[Any]"] = (),
    level: Level = "quick",
    unit: str | None = None,
    early: bool = False,
) -> Callable[[Judge], Judge]:
    """Declares a check.

    `facts` are asked for in the first round; one that is left out costs a round of its own.
    `level` is the lowest that runs the check. With a `unit`, the cluster file may give it a `min`.
    An `early` check runs before the rest of its group.
    """

    def declare(run: Judge) -> Judge:
        assert check_id not in _declared, f"two checks are named {check_id}"
        _declared[check_id] = Check(check_id, run, facts, level, unit, early)
        return run

    return declare


@cache
def all_checks() -> dict[str, Check]:
    """By id, in the order that they run."""
    suites = importlib.import_module("hpcdeploy.checks.suites")
    for module in pkgutil.iter_modules(suites.__path__, f"{suites.__name__}."):
        importlib.import_module(module.name)
    for kind in FOLDERS:
        own = {module.__name__ for module in scheduler_modules(kind, "checks", "*_check")}
        for one in list(_declared.values()):
            if one.run.__module__ in own:
                _declared[one.id] = replace(one, scheduler=kind)
    return {one.id: one for one in sorted(_declared.values(), key=_turn)}


def _turn(one: Check) -> tuple[int, int, bool, str]:
    """The checks of one module tie, and so keep the order in which they are written."""
    return LEVELS.index(one.level), GROUPS.index(one.group), not one.early, one.run.__module__
