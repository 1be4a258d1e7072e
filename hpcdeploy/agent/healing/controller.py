"""Carries out one decision on the controller: read, decide, write, act. One runs at a time."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from hpcdeploy.agent.healing import record, reports, rules
from hpcdeploy.agent.healing.case import WEEK
from hpcdeploy.agent.healing.decide import Decision, Situation, decide
from hpcdeploy.agent.healing.machine import ThisHost
from hpcdeploy.agent.healing.observations import Named, Observation
from hpcdeploy.agent.healing.record import CRASH, Record
from hpcdeploy.agent.healing.rules import Place, Rules
from hpcdeploy.agent.health.events import HEALER, Event, epoch
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers import slurm_reservations as reservations
from hpcdeploy.agent.schedulers.interface import Node, SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.agent.schedulers.slurm import forget_reasons
from hpcdeploy.base.hostlist import fold


@dataclass(frozen=True)
class Refusal:
    doing: str
    hosts: list[str]
    said: str

    @property
    def text(self) -> str:
        return f"{self.doing} {fold(self.hosts)}: {self.said}"


@dataclass
class Settled:
    now: float
    records: dict[str, Record]
    # Whether another run has the cluster's lock, or this one.
    run_is_alive: bool = False
    rules: Rules = field(default_factory=Rules)
    # Those that are open, and those to come.
    windows: list[reservations.Window] = field(default_factory=list)
    maybe_frozen: list[str] = field(default_factory=list)
    resumed: list[str] = field(default_factory=list)
    # Why the records could not be written. Nodes were then only drained.
    unwritten: str = ""
    # What the scheduler refused.
    refused: list[Refusal] = field(default_factory=list)


class Controller:
    def __init__(self, place: Place, host: ThisHost) -> None:
        self.place = place
        self.host = host
        self._scheduler = SCHEDULERS[place.scheduler]
        # As the last decision found them.
        self.nodes: dict[str, Node] = {}
        self._extras: dict[str, reports.Extra] = {}
        self._stored: str | None = None

    def locked(self) -> contextlib.AbstractContextManager[None]:
        if self.place.folder:
            return self.host.locked(self.place.own_lock)
        return contextlib.nullcontext()

    def foresee(
        self, observations: Sequence[Observation] = (), by: str = HEALER, everyone: bool = False
    ) -> tuple[Settled, Decision]:
        """The records as they are, and what would become of them. It changes nothing."""
        place = self.place
        is_slurm = place.folder and place.scheduler == "slurm"
        allowed = Rules(**json.loads((is_slurm and self.host.read(rules.PATH)) or "{}"))
        records = self._read_records()
        # The nodes first: one that has drained itself has reported before that.
        self.nodes = self._scheduler.read_nodes(self.host.run(self._scheduler.nodes))
        self._extras = reports.read(self.host.run(reports.listing())) if allowed.nodes else {}
        reserved = self.host.run(reservations.LISTING) if place.scheduler == "slurm" else ""
        now = self.host.now()
        windows = [one for one in reservations.read_windows(reserved) if one.end > now]
        situation = Situation(
            now,
            self.nodes,
            {name: extra.report for name, extra in self._extras.items() if extra.report},
            bool(place.folder) and self.host.is_locked(place.run_lock),
            windows={name: one.reason for name, one in reservations.open_at(windows, now).items()},
            kept_off=reservations.read_behind(reserved),
        )
        if everyone:
            observations = [*observations, *map(Named, self.nodes)]
        decision = decide(allowed, records, situation, observations, by)
        return Settled(now, records, situation.run_is_alive, allowed, windows), decision

    def settle(self, observations: Sequence[Observation] = (), by: str = HEALER) -> Settled:
        """Call it under `locked`. It may die at any point, and the next one goes on from there."""
        settled, decision = self.foresee(observations, by)
        settled.maybe_frozen = decision.maybe_frozen
        before = settled.records
        records = settled.records = decision.records
        if self.place.scheduler == "slurm":
            # First, since the next decision takes a node with this reservation to be behind.
            self._on_each("reserve", reservations.keep_jobs_off, decision.keep_off, settled)
            self._on_each("unreserve", reservations.let_jobs_on, decision.let_on, settled)
        # What is open is written before the scheduler hears of it, and is closed only after.
        leaving = {name: before.get(name, Record()) for name in decision.resumes}
        if not self.write({**records, **leaving}, settled):
            decision.resumes = []
            decision.orders = {}
            records.update(leaving)
        self._drain(decision.drains, settled)
        self._resume(decision.resumes, leaving, settled)
        with contextlib.suppress(SchedulerError):
            for command in forget_reasons(decision.old_reasons):
                self.host.run(command)
        self._give_orders(decision.orders, settled)
        if self.write(records, settled) and self.place.folder:
            kept_out = set(decision.resumes).difference(settled.resumed)
            events = [event for event in decision.events if event.host not in kept_out]
            try:
                if events:
                    self.host.append_events(self.place.folder, events)
            except OSError as error:
                settled.unwritten = f"{self.place.folder}: {error.strerror}"
        return settled

    def _read_records(self) -> dict[str, Record]:
        if not self.place.folder:
            return {}
        self._stored = self.host.read(self.place.records)
        if self._stored is None:
            return _of_an_earlier_release(self.host.read_events(self.place.folder), self.host.now())
        return record.loads(self._stored)

    def write(self, records: Mapping[str, Record], settled: Settled) -> bool:
        """Once it has failed, it is not tried again."""
        text = record.dumps(records)
        if self.place.folder and text != self._stored and not settled.unwritten:
            try:
                self.host.write(self.place.records, text)
                self._stored = text
            except OSError as error:
                settled.unwritten = f"{self.place.records}: {error.strerror}"
        return not settled.unwritten

    def _on_each(
        self, doing: str, command: Callable[[str], Run], names: Sequence[str], settled: Settled
    ) -> None:
        for name in names:
            try:
                self.host.run(command(name))
            except SchedulerError as error:
                settled.refused.append(Refusal(doing, [name], str(error)))

    def _drain(self, drains: Mapping[str, str], settled: Settled) -> None:
        alike: dict[str, list[str]] = {}
        for name, reason in drains.items():
            alike.setdefault(reason, []).append(name)
        for reason, names in alike.items():
            try:
                for command in self._scheduler.drain(names, reason):
                    self.host.run(command)
            except SchedulerError as error:
                settled.refused.append(Refusal("drain", names, str(error)))
            else:
                for name in names:
                    settled.records[name].shown = reason

    def _resume(self, names: Sequence[str], before: Mapping[str, Record], settled: Settled) -> None:
        if not names:
            return
        still_out: Collection[str] = ()
        try:
            for command in self._scheduler.resume(names):
                self.host.run(command)
        except SchedulerError as error:
            # Slurm refuses a node that is in service, and resumes the others all the same.
            still_out = names
            with contextlib.suppress(SchedulerError):
                nodes = self._scheduler.read_nodes(self.host.run(self._scheduler.nodes))
                still_out = {name for name in names if name not in nodes or nodes[name].reason}
            if still_out:
                settled.refused.append(Refusal("resume", list(still_out), str(error)))
        for name in names:
            if name in still_out:
                settled.records[name] = before[name]
            else:
                settled.records[name].shown = ""
                settled.resumed.append(name)

    def _give_orders(self, orders: Mapping[str, str], settled: Settled) -> None:
        for name, extra in self._extras.items():
            if extra.report and extra.order != orders.get(name, ""):
                try:
                    self.host.run(reports.writing(name, extra._replace(order=orders.get(name, ""))))
                except SchedulerError as error:
                    settled.refused.append(Refusal("give an order to", [name], str(error)))


def _of_an_earlier_release(events: Sequence[Event], now: float) -> dict[str, Record]:
    """Its events tell of the week's outages. What is open is read from the nodes' reasons."""
    records: dict[str, Record] = {}
    for event in events:
        strikes = records.setdefault(event.host, Record()).strikes
        is_outage = (event.event, event.check) == ("failed", CRASH) or (
            event.event == "drained" and event.check
        )
        if event.event == "resumed" and event.by != HEALER:
            strikes.clear()
        elif is_outage and epoch(event.time) > now - WEEK:
            strikes.append(epoch(event.time))
    return {name: own for name, own in records.items() if own.strikes}
