"""What a plan is made of, and how it is folded for people."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from hpcdeploy.agent.healing.observations import Missed
from hpcdeploy.agent.healing.questions import Overview
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy.compare import Action
from hpcdeploy.remote.ask import Round
from hpcdeploy.schedulers.releases import Releases, Upgrade
from hpcdeploy.state import words
from hpcdeploy.state.parts import STAGES, Part, write_once
from hpcdeploy.state.resources import Cost, Resource, ResourceId

Status = Literal["done", "failed", "blocked"]


@dataclass(frozen=True)
class ResourceChange:
    component: str
    resource: ResourceId
    action: Action
    cost: Cost
    diff: str
    status: Status | None = None
    # What the admin has to agree to: a loss that no file can undo, access, or an identity.
    consequence: str | None = None
    # Whether something that is there now is lost by it.
    overwrites: bool = False
    # The nodes that are drained for it, and the jobs that it would harm. They do not make it
    # another change.
    drains: frozenset[str] = field(default=frozenset(), compare=False)
    jobs: frozenset[str] = field(default=frozenset(), compare=False)


RESUME = ResourceChange(
    "scheduler",
    ResourceId.of("command", "check and resume"),
    "update",
    "live",
    "an earlier run left it drained",
)


RETIRE = ResourceChange(
    "users",
    ResourceId.of("command", "retire"),
    "update",
    "live",
    "it is gone from the file, and has users or the scheduler's key",
)


@dataclass(frozen=True)
class Pending:
    """The resources of a part that have to be applied, with the bookkeeping around them."""

    part: Part
    # By the id of the resource that makes the change. Bookkeeping has none.
    changes: dict[ResourceId, ResourceChange]
    # Whether it would harm jobs in a way that draining cannot prevent.
    held: bool = False
    # Whether its host is drained for it.
    rolls: bool = False
    # On the controller: the nodes that are drained because the scheduler's files change for them.
    redefines: frozenset[str] = frozenset()
    # The files of ours whose content it replaces, each with the SHA-256 of what is there now.
    overwrites: dict[str, str] = field(default_factory=dict)
    # The partitions that the file lacks and that still have jobs, each with its definition.
    closing: dict[str, str] = field(default_factory=dict)

    def after(self, *bookkeeping: Resource) -> "Pending":
        resources = (*bookkeeping, *self.part.resources)
        return replace(self, part=replace(self.part, resources=resources))

    def starts(self, unit: str) -> bool:
        return ResourceId.of("service", unit) in self.changes

    @property
    def follows_scheduler(self) -> bool:
        return any(resource.follows_scheduler for resource in self.part.resources)

    @property
    def needs_controller(self) -> bool:
        return self.part.stage == "nodes" or self.follows_scheduler


@dataclass(frozen=True)
class Plan:
    """Each pass over a plan gives a new one."""

    looked: Round
    pending: tuple[Pending, ...] = ()
    # The selected hosts whose state is known.
    read: frozenset[str] = frozenset()
    # Hosts that will be left alone, and so hold back what depends on them.
    excluded: frozenset[str] = frozenset()
    problems: tuple[Problem, ...] = ()
    # What makes `apply` stop before it changes anything.
    refusals: tuple[Problem, ...] = ()
    # What the admin has to agree to, besides the consequences of single changes.
    consequences: tuple[str, ...] = ()
    # How the file differs from that of the last run.
    summary: tuple[str, ...] = ()
    # Whether the scheduler does not answer, and has saved no state that it could start from.
    scheduler_state_is_missing: bool = False
    # For a controller that has none yet.
    new_cluster_id: str | None = None
    not_applicable: Mapping[str, list[str]] = field(default_factory=dict)
    # Nodes that an earlier run drained. While the scheduler is silent, there may be more.
    to_resume: tuple[str, ...] = ()
    scheduler_was_silent: bool = False
    # The nodes that have a reason in the scheduler.
    out_of_service: frozenset[str] = frozenset()
    # The nodes' records, from before the first change.
    overview: Overview = field(default_factory=lambda: Overview({}))
    # Nodes that are known to be out, and cannot be read or still have their fault.
    away: frozenset[str] = frozenset()
    # The hosts that will lack this plan's state.
    missed: tuple[Missed, ...] = ()
    releases: Releases = field(default_factory=Releases)
    # Hosts that are gone from the file and still have access. None if that was not looked at.
    departed: tuple[str, ...] | None = None
    # Those of them that cannot be retired.
    lost: tuple[str, ...] = ()
    # The sudo, groups and keys that the file takes from users, as "users.ada.sudo".
    revoked: tuple[str, ...] = ()

    @property
    def unreachable(self) -> list[str]:
        return list(self.looked.unreachable)

    @property
    def revoking_on(self) -> set[str]:
        """The hosts on which access is taken back."""
        return {item.part.host for item in self.pending if item.part.stage == "access"}

    @property
    def closing(self) -> dict[str, str]:
        return {name: text for item in self.pending for name, text in item.closing.items()}

    def refusing(self, *refusals: Problem) -> "Plan":
        return replace(self, refusals=(*self.refusals, *refusals))

    def noting(self, *problems: Problem) -> "Plan":
        return replace(self, problems=(*self.problems, *problems))

    def asking(self, *consequences: str) -> "Plan":
        return replace(self, consequences=(*self.consequences, *consequences))

    def with_bookkeeping(self, by_host: Mapping[str, Iterable[Resource]]) -> "Plan":
        """A host gets its own with its first change, and not at all if it has none."""
        pending = list(self.pending)
        left = dict(by_host)
        for index, item in sorted(enumerate(pending), key=lambda pair: _turn(pair[1])):
            if item.part.host in left:
                pending[index] = item.after(*left.pop(item.part.host))
        return replace(self, pending=tuple(pending))


def _turn(item: Pending) -> int:
    return STAGES.index(item.part.stage)


def once(pending: list[Pending]) -> list[Pending]:
    """Leave each change on shared storage to the first host that found it."""
    kept = []
    for item, part in zip(pending, write_once(item.part for item in pending), strict=True):
        if changes := {r.id: item.changes[r.id] for r in part.resources if r.id in item.changes}:
            kept.append(replace(item, part=part, changes=changes))
    return kept


def planned(plan: Plan) -> list[tuple[str, ResourceChange]]:
    pending = once(sorted(plan.pending, key=_turn))
    resumes = [(host, RESUME) for host in plan.to_resume]
    return [
        *((item.part.host, change) for item in pending for change in item.changes.values()),
        *resumes,
        *((host, RETIRE) for host in plan.departed or ()),
        *(upgrade_changes(plan.releases.upgrade).items() if plan.releases.upgrade else ()),
    ]


def upgrade_changes(upgrade: Upgrade) -> dict[str, ResourceChange]:
    """By host, in the order of their turns."""
    new = upgrade.release
    consequence = f"upgrades Slurm to {new}"
    if upgrade.called_off:
        consequence = "calls off the upgrade of Slurm"
    elif upgrade.controller:
        consequence += ", with no way back once the controller has started on it"
    first = [upgrade.controller] if upgrade.controller else []
    turns = {
        "first, after a copy of its state and of any database": first,
        "once the first controller has it": upgrade.standbys,
        "one node first, then in batches; running jobs go on": upgrade.nodes,
        "last": upgrade.logins,
    }
    return {
        host: ResourceChange(
            "scheduler",
            ResourceId.of("command", "upgrade Slurm"),
            "update",
            "restart",
            f"back to {new}" if upgrade.called_off else f"{upgrade.old[host]} -> {new}, {turn}",
            consequence=consequence,
        )
        for turn, hosts in turns.items()
        for host in hosts
    }


def consequences(plan: Plan) -> list[str]:
    """Each goes on from "The plan"."""
    own = (change.consequence for _, change in planned(plan) if change.consequence)
    return list(dict.fromkeys([*plan.consequences, *own]))


def to_confirm(plan: Plan) -> list[str]:
    """All that `apply` asks about before it starts. Each goes on from "The plan"."""
    changes = planned(plan)
    removed = [(change.resource, host) for host, change in changes if change.action == "remove"]
    drained = {host for _, change in changes for host in change.drains}
    rebooted = {host for host, change in changes if change.cost == "reboot"}
    deeds = {"drains": fold(drained), "reboots": fold(rebooted)}
    return [
        *consequences(plan),
        *words.by_hosts("removes", removed),
        *(f"{verb} {hosts}" for verb, hosts in deeds.items() if hosts),
    ]


def by_change(changes: Iterable[tuple[str, ResourceChange]]) -> dict[ResourceChange, list[str]]:
    alike: dict[ResourceChange, dict[str, ResourceChange]] = {}
    for host, change in changes:
        alike.setdefault(change, {})[host] = change
    return {
        replace(
            change,
            drains=frozenset(name for own in each.values() for name in own.drains),
            jobs=frozenset(job for own in each.values() for job in own.jobs),
        ): sorted(each, key=natural)
        for change, each in alike.items()
    }
