"""What a scheduler says of the releases that hosts have, and of the way to the declared one."""

from collections.abc import Mapping
from dataclasses import dataclass

from hpcdeploy.agent.slurm_upgrade.order import Order
from hpcdeploy.base.problems import Problem


@dataclass(frozen=True)
class Upgrade:
    release: str
    # For each host that takes part: the release that it has, and what it is told.
    old: Mapping[str, str]
    orders: Mapping[str, Order]
    # None once the first controller has the new release.
    controller: str | None = None
    standbys: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    # They have only the commands, and come last.
    logins: tuple[str, ...] = ()
    # The hosts that an earlier run has left in the middle. Their daemons may be stopped.
    begun: frozenset[str] = frozenset()
    # Whether that was on the way to a release which the file no longer names.
    called_off: bool = False


@dataclass(frozen=True)
class Releases:
    # Warnings that name every host whose release is not the declared one.
    differing: tuple[Problem, ...] = ()
    upgrade: Upgrade | None = None
    # Those of them that this run leaves so.
    left: tuple[Problem, ...] = ()
    refusals: tuple[Problem, ...] = ()
