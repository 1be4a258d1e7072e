"""What the admin's machine asks of the controller."""

from __future__ import annotations

from dataclasses import dataclass, field

from hpcdeploy.agent.healing import brake, healer, record
from hpcdeploy.agent.healing.case import MOST_STRIKES
from hpcdeploy.agent.healing.controller import Controller, Settled
from hpcdeploy.agent.healing.machine import ThisHost
from hpcdeploy.agent.healing.observations import (
    CaughtUp,
    Checked,
    Claimed,
    HoldAsked,
    Missed,
    Named,
    Observation,
    Released,
    ResumeAsked,
    Switched,
)
from hpcdeploy.agent.healing.record import OFFENDER, Fault, Record
from hpcdeploy.agent.healing.rules import RECORDS, Place
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.schedulers.slurm_reservations import Window, open_at
from hpcdeploy.base.hostlist import expand

# A question travels as its repr, which needs these.
__all__ = [
    "CaughtUp",
    "Checked",
    "Claimed",
    "Cure",
    "Fault",
    "Harm",
    "HoldAsked",
    "Missed",
    "Named",
    "Offenders",
    "Oversee",
    "Pasts",
    "Place",
    "ReadRecords",
    "Released",
    "ResumeAsked",
    "Settle",
    "Switched",
]
# A node is not known to be fine once it has missed this many checks.
_MISSED_CHECKS = 3


@dataclass(frozen=True)
class Settle(Question[Settled]):
    """Gives the records of the nodes that the observations name."""

    place: Place
    observations: tuple[Observation, ...]
    by: str

    def time_limit(self) -> float:
        return 300.0

    def answer(self, host: ThisHost | None = None) -> Settled:
        controller = Controller(self.place, host or ThisHost())
        with controller.locked():
            settled = controller.settle(self.observations, self.by)
        named = {observation.host for observation in self.observations}
        settled.records = {name: one for name, one in settled.records.items() if name in named}
        return settled


@dataclass
class Overview:
    # Of the nodes that have something open, with the reports that the healer has yet to read.
    records: dict[str, Record]
    heals: bool = False
    healer_trouble: str = ""
    max_out: int = 0
    brake_is_on: bool = False
    # Nodes in service whose own checks have not been heard of lately.
    unchecked: list[str] = field(default_factory=list)
    # Why each of these has no load test.
    untested: dict[str, str] = field(default_factory=dict)
    # Whether it is known that no run has the cluster's lock.
    no_run_is_alive: bool = False
    # By the controller's clock.
    now: float = 0
    # Those that are open, and those to come.
    windows: list[Window] = field(default_factory=list)


@dataclass(frozen=True)
class Oversee(Question[Overview]):
    """It changes nothing."""

    place: Place

    def time_limit(self) -> float:
        return 60.0

    def answer(self, host: ThisHost | None = None) -> Overview:
        host = host or ThisHost()
        controller = Controller(self.place, host)
        settled, decision = controller.foresee(everyone=True)
        rules = settled.rules
        records = decision.records
        # Also for nodes that do not check themselves.
        for name, window in open_at(settled.windows, settled.now).items():
            records.setdefault(name, Record()).window = window.reason
        overview = Overview({name: one for name, one in records.items() if one.has_open})
        overview.now = settled.now
        overview.windows = settled.windows
        overview.no_run_is_alive = bool(self.place.folder) and not settled.run_is_alive
        if not rules.nodes:
            return overview
        overview.heals = True
        overview.healer_trouble = healer.trouble(self.place, host)
        overview.max_out = rules.max_out
        overview.brake_is_on = not brake.room(records.values(), rules.max_out)
        earliest = settled.now - _MISSED_CHECKS * rules.interval - 60
        for name in expand(rules.nodes):
            if name in controller.nodes and controller.nodes[name].healthy:
                own = records[name]
                if own.reported < earliest and not own.window:
                    overview.unchecked.append(name)
                if why := own.load_refused or (own.load and own.load.untested):
                    overview.untested[name] = why
        return overview


@dataclass(frozen=True)
class Pasts(Question[dict[str, dict[str, str]]]):
    """What each node had when it last passed."""

    folder: str

    def answer(self, host: ThisHost | None = None) -> dict[str, dict[str, str]]:
        text = (host or ThisHost()).read(f"{self.folder}/{RECORDS}")
        return {name: own.had for name, own in record.loads(text).items()} if text else {}


@dataclass(frozen=True)
class ReadRecords(Question[dict[str, Record]]):
    """As they were last written, so it needs no scheduler."""

    folder: str

    def answer(self, host: ThisHost | None = None) -> dict[str, Record]:
        text = (host or ThisHost()).read(f"{self.folder}/{RECORDS}")
        return record.loads(text) if text else {}


@dataclass(frozen=True)
class Offenders(Question[dict[str, int]]):
    """The repeat offenders, each with its number of faults."""

    folder: str

    def answer(self, host: ThisHost | None = None) -> dict[str, int]:
        text = (host or ThisHost()).read(f"{self.folder}/{RECORDS}")
        records = record.loads(text) if text else {}
        return {
            name: max(len(own.strikes), MOST_STRIKES)
            for name, own in records.items()
            if OFFENDER in own.faults
        }
