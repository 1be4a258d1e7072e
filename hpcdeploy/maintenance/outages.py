"""Turns the nodes' events into the spans of their faults, and of their time out of service."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from hpcdeploy.agent.health.events import Event, epoch


@dataclass
class FaultSpan:
    host: str
    check: str
    message: str
    start: float
    end: float = math.inf
    incident: str | None = None
    # The brake keeps the node in service, so a return to service does not end it.
    braked: bool = False


@dataclass(frozen=True)
class Outage:
    host: str
    start: float
    end: float
    has_fault: bool


@dataclass
class _Node:
    faults: dict[str, FaultSpan] = field(default_factory=dict)
    # While it is out: the time of its last event.
    out_since: float | None = None


def spans(events: Iterable[Event]) -> tuple[list[FaultSpan], list[Outage]]:
    """What has not ended ends at infinity. The outages of one host do not overlap."""
    nodes: dict[str, _Node] = {}
    faults = []
    outages = []
    for event in sorted(events, key=lambda event: event.time):
        node = nodes.setdefault(event.host, _Node())
        now = epoch(event.time)
        if node.out_since is not None:
            outages.append(Outage(event.host, node.out_since, now, bool(node.faults)))
        if event.event == "resumed":
            node.out_since = None
        elif event.event == "drained" or node.out_since is not None:
            node.out_since = now
        if event.check and event.check not in node.faults and event.event in ("failed", "drained"):
            node.faults[event.check] = FaultSpan(event.host, event.check, event.message, now)
            faults.append(node.faults[event.check])
        if named := node.faults.get(event.check or ""):
            named.incident = event.incident or named.incident
            named.braked = event.event == "held"
        for fault in list(node.faults.values()):
            is_closed = fault is named and event.event in ("passed", "waived")
            if is_closed or (event.event == "resumed" and not fault.braked):
                fault.end = now
                del node.faults[fault.check]
    outages += [
        Outage(host, node.out_since, math.inf, bool(node.faults))
        for host, node in nodes.items()
        if node.out_since is not None
    ]
    return faults, outages
