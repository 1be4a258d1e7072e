"""What a check needs, what its failure does to jobs, and what may cure it.

The values travel to hosts as their `repr`, so each `repr` is code.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto

SITE_CHECKS = "site.checks"


class Needs(Flag):
    # Only the node, which therefore runs the check by itself.
    NODE = auto()
    # The whole cluster file, its users or its scheduler.
    CLUSTER = auto()
    # Hosts of the same kind, to compare with.
    SIBLINGS = auto()
    # A second host, to send to.
    PEER = auto()
    # A host without jobs, to put load on.
    LOAD = auto()

    def __repr__(self) -> str:
        return f"Needs({self.value})"


class Harm(str, Enum):
    """The worst comes first."""

    BREAKS_JOBS = "breaks-jobs"
    SLOWS_JOBS = "slows-jobs"
    # The mistake may be hpcdeploy's own, or the cluster file's.
    UNSURE = "unsure"

    def __repr__(self) -> str:
        return f"Harm.{self.name}"


class Cure(str, Enum):
    PERSON = "person"
    REBOOT = "reboot"
    # Jobs cause the fault, and it goes with what they left. It is not held against the node.
    CLEANUP = "cleanup"

    def __repr__(self) -> str:
        return f"Cure.{self.name}"


@dataclass(frozen=True)
class Traits:
    needs: Needs
    harm: Harm
    cure: Cure = Cure.PERSON

    @property
    def on_node(self) -> bool:
        """Whether the node's own health check runs it."""
        return self.needs == Needs.NODE


def traits_of(table: Mapping[str, Traits], check: str) -> Traits:
    """An id that the table lacks may be one that another release left in a node's record."""
    listed_as = SITE_CHECKS if check.startswith("site.") else check
    return table.get(listed_as, Traits(Needs.CLUSTER, Harm.UNSURE))
