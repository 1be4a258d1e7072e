"""What the controller keeps of each node. A node is in service when nothing is open."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from hpcdeploy.agent.healing.rules import RECORDS
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.power.identity import Identity

FORMAT = 1
# In place of a check's id.
CRASH = "host.crash"
OFFENDER = "host.faults"
SPEED = "gpu.speed"

# The same check passes; the node goes through all its checks; it does so with no job left on it;
# or an admin resumes it.
Closer = Literal["check", "node", "empty node", "admin"]
Work = Literal["apply", "reboot", "update", "healing"]


@dataclass(frozen=True)
class Fault:
    check: str
    message: str
    harm: Harm = Harm.BREAKS_JOBS
    cure: Cure = Cure.PERSON
    closed_by: Closer = "check"
    # It does not count towards a repeat offender, as when the node was still starting.
    excused: bool = False
    # The rest is the controller's to fill in. Times are seconds since the epoch.
    since: float = 0
    last_seen: float = 0
    # The brake keeps the node in service in spite of it.
    braked: bool = False
    rebooted: bool = False
    # The same for all nodes that got this fault at once.
    incident: str | None = None
    # It came during a maintenance window, and is news only if it outlasts that.
    in_window: bool = False


def read_fault(stored: Mapping[str, Any]) -> Fault:
    return Fault(**{**stored, "harm": Harm(stored["harm"]), "cure": Cure(stored["cure"])})


@dataclass(frozen=True)
class Claim:
    """A run is working on the node."""

    work: Work
    by: str
    since: float


@dataclass(frozen=True)
class Hold:
    """An admin has taken the node out."""

    reason: str
    by: str
    since: float


@dataclass(frozen=True)
class Behind:
    """The node has missed an `apply`."""

    since: float
    # That `apply` took access back.
    keeps_access: bool = False
    # It takes jobs for now. Once it is out for anything else, it has to catch up first.
    in_service: bool = False


@dataclass(frozen=True)
class Silence:
    """The node does not answer, and nobody works on it."""

    since: float
    # When the healer last looked at it and its BMC.
    looked_at: float = 0
    # Why it has had no power cycle.
    spared_for: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Load:
    """What a load test measured."""

    at: float
    # GPUs of one family are siblings.
    family: str = ""
    # A value for each GPU, by the figure's name.
    figures: dict[str, list[float]] = field(default_factory=dict)
    # The GPUs that gave a wrong result.
    wrong: list[int] = field(default_factory=list)
    # Why some or all GPUs have no figures.
    untested: str = ""


@dataclass
class Record:
    faults: dict[str, Fault] = field(default_factory=dict)
    claim: Claim | None = None
    hold: Hold | None = None
    behind: Behind | None = None
    # The reason of the maintenance window that it is in. That window's reservation keeps jobs off.
    window: str = ""
    # The reason that the scheduler was last known to have. Any other is news.
    shown: str = ""
    # When each outage of the last week ended.
    strikes: list[float] = field(default_factory=list)
    # The time and the boot of the node's last report.
    reported: float = 0
    boot: str = ""
    # What it had when it last passed, by the id of the check that reads it.
    had: dict[str, str] = field(default_factory=dict)
    # The last load test, and the best figures of those that it passed.
    load: Load | None = None
    best: Load | None = None
    load_started: float = 0
    # What Slurm said, if it did not take the last one as a job.
    load_refused: str = ""
    suspected: float = 0
    idle_since: float = 0
    # By this its BMC is told from another's.
    identity: Identity = field(default_factory=Identity)
    silence: Silence | None = None
    # When healing cycled its power, if it did in this outage.
    cycled: float = 0

    @property
    def is_being_cycled(self) -> bool:
        claim = self.claim
        return claim is not None and claim.work == "healing" and claim.since == self.cycled

    @property
    def draining_faults(self) -> list[Fault]:
        """Oldest first, but what a check found goes before what Slurm noticed."""
        faults = [fault for fault in self.faults.values() if not fault.braked]
        return sorted(faults, key=lambda fault: (fault.closed_by != "check", fault.since))

    @property
    def must_catch_up(self) -> bool:
        return bool(self.behind and not self.behind.in_service)

    @property
    def is_taken_out(self) -> bool:
        """By an admin or by healing, and not only for the time of a run."""
        return bool(self.hold or self.window or any(not f.braked for f in self.faults.values()))

    @property
    def is_out(self) -> bool:
        return self.is_taken_out or self.must_catch_up or bool(self.claim)

    @property
    def has_open(self) -> bool:
        return bool(self.hold or self.claim or self.faults or self.behind or self.window)

    def copy(self) -> Record:
        return replace(self, faults=dict(self.faults), strikes=list(self.strikes))


def dumps(records: Mapping[str, Record]) -> str:
    return json.dumps({"format": FORMAT, "nodes": records}, default=vars)


def loads(text: str) -> dict[str, Record]:
    """Raises ValueError for a text that is broken, or of a later release."""
    try:
        stored = json.loads(text)
        known = {one.name for one in fields(Record)}
        if stored["format"] <= FORMAT and all(map(known.issuperset, stored["nodes"].values())):
            records = {name: Record(**own) for name, own in stored["nodes"].items()}
            for name, own in stored["nodes"].items():
                record = records[name]
                record.faults = {check: read_fault(one) for check, one in own["faults"].items()}
                record.claim = own["claim"] and Claim(**own["claim"])
                record.hold = own["hold"] and Hold(**own["hold"])
                record.behind = own.get("behind") and Behind(**own["behind"])
                record.identity = Identity(**own.get("identity", {}))
                record.silence = own.get("silence") and Silence(**own["silence"])
                record.load = own["load"] and Load(**own["load"])
                record.best = own["best"] and Load(**own["best"])
            return records
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{RECORDS} is broken. Move it away, and it is made again") from None
    raise ValueError(f"{RECORDS} was written by a newer hpcdeploy")
