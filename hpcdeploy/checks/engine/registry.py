"""Finds the checks, each of which is declared once, where it is written."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, get_args

from hpcdeploy.agent.health.node_check import NodeCheck, node_checks
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.traits import Cure, Harm, Needs, Traits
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
    passes_when: str
    traits: Traits
    run: Judge
    facts: Sequence["Fact[Any]"] = ()
    level: Level = "quick"
    unit: str | None = None
    early: bool = False
    part_of: str | None = None
    # The `scheduler.kind` that it is for, if it is in that one's folder.
    scheduler: str | None = None
    # If it needs only the node.
    on_node: NodeCheck | None = None

    @property
    def group(self) -> str:
        return self.id.partition(".")[0]


_declared: dict[str, Check] = {}


def check(
    check_id: str,
    passes_when: str,
    *,
    needs: Needs,
    harm: Harm,
    cure: Cure = Cure.PERSON,
    facts: Sequence["Fact[Any]"] = (),
    level: Level = "quick",
    unit: str | None = None,
    early: bool = False,
    part_of: str | None = None,
) -> Callable[[Judge], Judge]:
    """Declares a check that needs more than the node. The others are under `@node_check`.

    `passes_when` is its line in the manual. `facts` are asked for in the first round; one that is
    left out costs a round of its own. `level` is the lowest that runs the check. With a `unit`, the
    cluster file may give it a `min`. An `early` check runs before the rest of its group. It takes
    the `skip` and the `min` of the check that it is `part_of`.
    """

    def declare(run: Judge) -> Judge:
        assert check_id not in _declared, f"two checks are named {check_id}"
        assert needs != Needs.NODE, f"{check_id} belongs in agent/health/checks"
        _declared[check_id] = Check(
            check_id,
            passes_when,
            Traits(needs, harm, cure),
            run,
            facts=facts,
            level=level,
            unit=unit,
            early=early,
            part_of=part_of,
        )
        return run

    return declare


def _for_validate(own: NodeCheck) -> Check:
    def run(survey: "Survey") -> Iterable[Result]:
        return survey.judge_nodes(own)

    return Check(own.id, own.passes_when, own.traits, run, early=True, on_node=own)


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
    every = [*map(_for_validate, node_checks()), *_declared.values()]
    by_id = {one.id: one for one in sorted(every, key=_turn)}
    assert len(by_id) == len(every), "a check has the id of a node check"
    return by_id


def traits() -> dict[str, Traits]:
    """Of every check, for code that cannot import them. `traits_of` reads it."""
    return {one.id: one.traits for one in all_checks().values()}


def _turn(one: Check) -> tuple[bool, int, int, bool, str]:
    """The checks of one module tie, and so keep the order in which they are written."""
    return (
        one.id != "host.reachable",
        LEVELS.index(one.level),
        GROUPS.index(one.group),
        not one.early,
        one.run.__module__,
    )
