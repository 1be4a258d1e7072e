"""The one function that decides which nodes are in service. It reads and changes nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from hpcdeploy.agent.healing import brake, frozen, load_tests, reasons
from hpcdeploy.agent.healing.case import Case
from hpcdeploy.agent.healing.observations import Frozen, Named, NodeReport, Observation, Spared
from hpcdeploy.agent.healing.record import Claim, Record
from hpcdeploy.agent.healing.rules import Rules
from hpcdeploy.agent.health.events import HEALER, Event
from hpcdeploy.agent.health.traits import Cure
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.base.hostlist import expand, natural

Order = Literal["reboot", "load-test"]
# A server with terabytes of memory takes a quarter of an hour.
REBOOT_SECONDS = 1800
# Each reason takes a command of its own.
_MOST_REASONS = 20


@dataclass(frozen=True)
class Situation:
    now: float
    nodes: Mapping[str, Node]
    reports: Mapping[str, NodeReport] = field(default_factory=dict)
    # Whether an `apply`, or another run that changes hosts, has the cluster's lock.
    run_is_alive: bool = False
    # The reason of each node's open maintenance window.
    windows: Mapping[str, str] = field(default_factory=dict)
    # The nodes that a reservation keeps jobs off, because they are behind.
    kept_off: Collection[str] = ()


@dataclass
class Decision:
    records: dict[str, Record]
    events: list[Event] = field(default_factory=list)
    # With the reason of each.
    drains: dict[str, str] = field(default_factory=dict)
    resumes: list[str] = field(default_factory=list)
    # Nodes in service whose last reason is to be taken away.
    old_reasons: list[str] = field(default_factory=list)
    # Nodes that are to get the reservation of one that is behind, and to lose it.
    keep_off: list[str] = field(default_factory=list)
    let_on: list[str] = field(default_factory=list)
    # Silent nodes that get a power cycle, if the healer finds them frozen.
    maybe_frozen: list[str] = field(default_factory=list)
    # What nodes are to do now. Any other order is withdrawn.
    orders: dict[str, Order] = field(default_factory=dict)


def decide(
    rules: Rules,
    records: Mapping[str, Record],
    situation: Situation,
    observations: Sequence[Observation] = (),
    by: str = HEALER,
) -> Decision:
    """`by` is who brought the observations.

    A node that does not check itself is left alone, unless an observation names it.
    """
    now = situation.now
    healed = set(expand(rules.nodes))
    names = (healed | {one.host for one in observations}) & situation.nodes.keys()
    cases = {
        name: Case(name, records.get(name, Record()), situation.nodes[name], now, name in healed)
        for name in sorted(names, key=natural)
    }
    for name, case in cases.items():
        case.hear_reservations(situation.windows.get(name, ""), name in situation.kept_off)
        case.hear_scheduler(situation.run_is_alive)
        if name in situation.reports and case.heals:
            case.hear_report(situation.reports[name])
    load_tests.judge(cases)
    for one in observations:
        if one.host in cases and not isinstance(one, (Named, Frozen, Spared)):
            cases[one.host].hear(one, by, situation.run_is_alive)
    for case in cases.values():
        case.end_window()
    brake.find_incidents(rules, cases.values(), now)
    for case in cases.values():
        case.count_strikes()
    brake.apply(rules, cases.values())
    _reboot(rules, cases.values(), situation)
    frozen.note_silences(cases.values())
    room = _room_for_reboots(rules, cases.values())
    maybe_frozen = frozen.cycle(rules, cases, observations, room, situation.run_is_alive)

    # A node that has left the scheduler may come back, and is then no better than it was.
    kept = {
        name: own if name in situation.nodes else replace(own, claim=None, shown="")
        for name, own in records.items()
        if name in situation.nodes or own.faults or own.hold
    }
    decision = Decision({**kept, **{name: case.record for name, case in cases.items()}})
    decision.maybe_frozen = maybe_frozen
    decision.let_on = [name for name in situation.kept_off if name not in situation.nodes]
    for case in cases.values():
        case.keep_behind()
        if case.record.must_catch_up != (case.name in situation.kept_off):
            (decision.keep_off if case.record.must_catch_up else decision.let_on).append(case.name)
        _act(case, decision)
        if case.record.claim and case.record.claim.work == "healing" and not case.record.hold:
            if not case.record.is_being_cycled:
                decision.orders[case.name] = "reboot"
        elif not situation.run_is_alive and load_tests.awaits_retest(rules, case):
            decision.orders[case.name] = "load-test"
        decision.events += case.story()
    if len(set(decision.drains.values())) > _MOST_REASONS:
        decision.drains = {name: reasons.shared(cases[name].record) for name in decision.drains}
    return decision


def _room_for_reboots(rules: Rules, cases: Collection[Case]) -> int:
    claims = (case.record.claim for case in cases)
    return rules.max_out - sum(claim.work == "healing" for claim in claims if claim)


def _reboot(rules: Rules, cases: Collection[Case], situation: Situation) -> None:
    """One reboot for a fault that it may cure, and never while hosts are being changed."""
    now = situation.now
    for case in cases:
        claim = case.record.claim
        is_overdue = claim and now - claim.since > REBOOT_SECONDS + rules.interval
        if claim and claim.work == "healing" and is_overdue:
            case.record.claim = None
    room = _room_for_reboots(rules, cases)
    if not rules.reboot or situation.run_is_alive:
        return
    spared = set(expand(rules.never_rebooted))
    for case in cases:
        record = case.record
        # A node's next report comes after all others' first, which may show an incident.
        curable = [
            fault
            for fault in record.draining_faults
            if fault.cure is Cure.REBOOT
            and not (fault.rebooted or fault.incident)
            and fault.last_seen > fault.since
            and now - fault.since >= rules.interval
        ]
        is_taken = record.hold or record.claim or record.window
        is_free = case.heals and not (is_taken or case.name in spared)
        if room > 0 and curable and is_free and case.node.parked and case.node.answers:
            room -= 1
            record.claim = Claim("healing", HEALER, now)
            record.faults.update({one.check: replace(one, rebooted=True) for one in curable})
            case.tell("rebooted", curable[0], "A reset may cure it.")


def _act(case: Case, decision: Decision) -> None:
    """The scheduler's state and reason follow from the record."""
    node = case.node
    record = case.record
    listed = reasons.text_of(node)
    wanted = reasons.of(record)
    if node.invalid:
        # Slurm refuses to resume it, and writes its own reason again at each registration.
        return
    if wanted:
        if reasons.is_same(listed, wanted) and (node.drained or case.slurm_reboots_it):
            record.shown = wanted
        else:
            decision.drains[case.name] = wanted
    elif case.slurm_reboots_it:
        return
    elif (listed and case.is_listed_out and reasons.is_same(listed, record.shown)) or (
        case.resumed_by and not (node.healthy or node.is_in_maintenance)
    ):
        decision.resumes.append(case.name)
    elif node.has_old_reason:
        decision.old_reasons.append(case.name)
