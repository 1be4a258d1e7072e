"""What a plan is made of, and how it is folded for people."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from hpcdeploy.deploy.compare import Action
from hpcdeploy.hostlist import natural
from hpcdeploy.problems import Problem
from hpcdeploy.state.parts import STAGES, Part, write_once
from hpcdeploy.state.resources import Cost

Status = Literal["done", "failed", "blocked"]


@dataclass(frozen=True)
class Change:
    component: str
    resource: str
    action: Action
    cost: Cost
    diff: str
    status: Status | None = None


@dataclass(frozen=True)
class Pending:
    """The resources of a part that have to be applied, with the bookkeeping around them."""

    part: Part
    # By the id of the resource that makes the change. Bookkeeping has none.
    changes: dict[str, Change]
    # Whether it must wait, for jobs that it would harm.
    held: bool = False


@dataclass
class Plan:
    pending: list[Pending] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)
    # Hosts that will be left alone, and so hold back what depends on them.
    excluded: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)
    # What makes `apply` stop before it changes anything.
    refusals: list[Problem] = field(default_factory=list)
    not_applicable: dict[str, list[str]] = field(default_factory=dict)


def once(pending: list[Pending]) -> list[Pending]:
    """Leave each change on shared storage to the first host that found it."""
    kept = []
    for item, part in zip(pending, write_once(item.part for item in pending), strict=True):
        if changes := {r.id: item.changes[r.id] for r in part.resources if r.id in item.changes}:
            kept.append(Pending(part, changes, item.held))
    return kept


def planned(plan: Plan) -> list[tuple[str, Change]]:
    pending = once(sorted(plan.pending, key=lambda item: STAGES.index(item.part.stage)))
    return [(item.part.host, change) for item in pending for change in item.changes.values()]


def by_change(changes: Iterable[tuple[str, Change]]) -> dict[Change, list[str]]:
    hosts: dict[Change, list[str]] = {}
    for host, change in changes:
        hosts.setdefault(change, []).append(host)
    return {change: sorted(names, key=natural) for change, names in hosts.items()}
