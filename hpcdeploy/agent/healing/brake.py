"""What depends on many nodes at once: incidents, and how many nodes may be out."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from hpcdeploy.agent.healing.case import Case
from hpcdeploy.agent.healing.record import OFFENDER, Record
from hpcdeploy.agent.healing.rules import Rules
from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.health.traits import Harm

# One fault on this many nodes at once is an incident.
MANY = 3
_SHORTEST_WINDOW = 120


def find_incidents(rules: Rules, cases: Collection[Case], now: float) -> None:
    """At once means within two intervals, since each node is heard once in an interval."""
    earliest = now - max(2 * rules.interval, _SHORTEST_WINDOW)
    many = max(min(MANY, len(cases)), 2)
    recent: dict[str, list[Case]] = {}
    for case in cases:
        for check, fault in case.record.faults.items():
            if fault.since >= earliest and check != OFFENDER and not fault.in_window:
                recent.setdefault(check, []).append(case)
    for check, members in recent.items():
        faults = [case.record.faults[check] for case in members]
        incident = next((fault.incident for fault in faults if fault.incident), None)
        if not incident and len(members) >= many:
            incident = f"{check} {timestamp(min(fault.since for fault in faults))}"
        for case, fault in zip(members, faults):
            if incident and not fault.incident:
                case.record.faults[check] = replace(fault, incident=incident)


def _takes_room(record: Record) -> bool:
    return any(
        not fault.braked and fault.harm is not Harm.BREAKS_JOBS for fault in record.faults.values()
    )


def room(records: Iterable[Record], max_out: int) -> int:
    """For nodes whose faults do not break jobs. At 0 the brake is on."""
    return max(max_out - sum(map(_takes_room, records)), 0)


def apply(rules: Rules, cases: Collection[Case]) -> None:
    """Gives the room to the faults that have waited longest, and to doubtful ones last."""
    left = room((case.record for case in cases), rules.max_out)
    waiting = [
        (fault.harm is Harm.UNSURE, fault.since, index, case, fault)
        for index, case in enumerate(cases)
        for fault in case.record.faults.values()
        if fault.braked and not fault.in_window
    ]
    for *_, case, fault in sorted(waiting, key=lambda row: row[:3]):
        has_room = _takes_room(case.record)
        if has_room or left:
            left -= not has_room
            case.record.faults[fault.check] = replace(fault, braked=False)
        elif fault.check not in case.before.faults and not case.record.is_out:
            case.tell("held", fault, f"Left in service: the brake allows {rules.max_out} out.")
