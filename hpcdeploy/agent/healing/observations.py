"""What nodes, admins and rollouts tell the controller. Times are by the controller's clock."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Union

from hpcdeploy.agent.healing.reasons import one_line
from hpcdeploy.agent.healing.record import Fault, Load, Work
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.health.verdict import Verdict
from hpcdeploy.agent.power.identity import Identity


def faults_of(verdicts: Iterable[Verdict], excused: bool = False) -> tuple[Fault, ...]:
    return tuple(
        Fault(
            verdict.check,
            one_line(verdict.message),
            verdict.harm or Harm.UNSURE,
            verdict.cure or Cure.PERSON,
            excused=excused,
        )
        for verdict in verdicts
        if verdict.state == "fail"
    )


def passes_of(verdicts: Iterable[Verdict]) -> tuple[str, ...]:
    return tuple(verdict.check for verdict in verdicts if verdict.state == "pass")


@dataclass(frozen=True)
class NodeReport:
    """What a node found when it last checked itself. Its times are by its own clock."""

    at: float
    boot: str
    # The cluster file expects the same of all nodes of one kind.
    kind: str
    passed: tuple[str, ...] = ()
    failed: tuple[Fault, ...] = ()
    # Those of `failed` that this node has never passed.
    never_passed: tuple[str, ...] = ()
    had: dict[str, str] = field(default_factory=dict)
    load: Load | None = None
    # When a job last asked for a load test.
    suspected: float = 0
    identity: Identity = field(default_factory=Identity)


@dataclass(frozen=True)
class Checked:
    """A person has run checks. The brake does not hold back what they found."""

    host: str
    # When they began. A fault that was seen since is not closed by them.
    at: float
    passed: tuple[str, ...] = ()
    failed: tuple[Fault, ...] = ()
    # Whether all that a node checks of itself was among them.
    whole: bool = False


@dataclass(frozen=True)
class HoldAsked:
    host: str
    reason: str


@dataclass(frozen=True)
class ResumeAsked:
    host: str
    # When the command began. A hold that was made since stays.
    at: float
    force: bool = False


@dataclass(frozen=True)
class Claimed:
    host: str
    work: Work


@dataclass(frozen=True)
class Released:
    host: str
    work: Work


@dataclass(frozen=True)
class Missed:
    """An `apply` goes on without the node."""

    host: str
    keeps_access: bool = False
    # Whether it may go on taking jobs, if it does now.
    in_service: bool = False


@dataclass(frozen=True)
class CaughtUp:
    host: str


@dataclass(frozen=True)
class Switched:
    """An admin is about to cut its power, or has checked it since the power came back."""

    host: str
    on: bool


@dataclass(frozen=True)
class Frozen:
    """The healer finds it silent, with its power on, and the BMC is its own."""

    host: str


@dataclass(frozen=True)
class Spared:
    """The healer cannot cycle its power."""

    host: str
    why: str


@dataclass(frozen=True)
class Named:
    """Nothing is new, but the node is to be looked at even where healing is off."""

    host: str


FromAdmin = Union[Checked, HoldAsked, ResumeAsked, Claimed, Released, Missed, CaughtUp, Switched]
Observation = Union[FromAdmin, Frozen, Spared, Named]
