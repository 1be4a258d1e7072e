"""A plan's changes as they are reported: each once, with all the hosts that get it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.deploy import changes
from hpcdeploy.deploy.changes import Status
from hpcdeploy.deploy.compare import Action
from hpcdeploy.state.resources import Cost


@dataclass(frozen=True, kw_only=True)
class Change:
    hosts: tuple[str, ...]
    component: str
    resource: str
    action: Action
    cost: Cost
    diff: str
    drains: tuple[str, ...]
    jobs: tuple[str, ...]
    consequence: str | None = None
    # Whether something that is there now is lost by it.
    overwrites: bool = False
    # None in a plan.
    status: Status | None = None

    @property
    def needs_confirming(self) -> bool:
        return bool(
            self.action == "remove" or self.cost == "reboot" or self.drains or self.consequence
        )


def folded(
    by_host: Iterable[tuple[str, changes.ResourceChange]], status: Status | None = None
) -> list[Change]:
    """`status` is for those that have none yet."""
    return [
        Change(
            hosts=tuple(hosts),
            component=change.component,
            resource=change.resource,
            action=change.action,
            cost=change.cost,
            diff=change.diff,
            drains=tuple(sorted(change.drains, key=natural)),
            jobs=tuple(sorted(change.jobs, key=natural)),
            consequence=change.consequence,
            overwrites=change.overwrites,
            status=change.status or status,
        )
        for change, hosts in changes.by_change(by_host).items()
    ]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def extent(made: Sequence[Change]) -> str:
    hosts = {host for change in made for host in change.hosts}
    return f"{count(len(made), 'change')} on {fold(hosts)}"
