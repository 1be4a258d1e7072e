"""Which nodes have stayed silent, and may have their one power cycle."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hpcdeploy.agent.healing import brake
from hpcdeploy.agent.healing.case import Case
from hpcdeploy.agent.healing.observations import Frozen, Observation, Spared
from hpcdeploy.agent.healing.record import Claim, Silence
from hpcdeploy.agent.healing.rules import Rules
from hpcdeploy.agent.health.events import HEALER
from hpcdeploy.base.hostlist import expand

# Nodes that fall silent within this time of each other may have one cause.
_TOGETHER_SECONDS = 600


def note_silences(cases: Collection[Case]) -> None:
    """The time in which somebody works on a node does not count."""
    for case in cases:
        record = case.record
        is_heard = case.node.answers or record.reported != case.before.reported
        is_worked_on = record.hold or record.window or record.claim
        if is_heard or is_worked_on or not case.heals:
            record.silence = None
        elif not record.silence:
            record.silence = Silence(case.now)
        if not record.is_out:
            record.cycled = 0


def cycle(
    rules: Rules,
    cases: Mapping[str, Case],
    observations: Sequence[Observation],
    room: int,
    run_is_alive: bool,
) -> list[str]:
    """Claims the nodes that the healer has found frozen. Gives those that it is to look at next.

    `room` is how many more nodes the brake allows to reboot.
    """
    for one in observations:
        if isinstance(one, Spared) and one.host in cases:
            _give_up(cases[one.host], one.why)
    confirmed = {one.host for one in observations if isinstance(one, Frozen)}
    able = [cases[name] for name in expand(rules.power_cycled) if name in cases]
    waiting = [(case, silence) for case in able if (silence := _long_silence(rules, case))]
    starts = sorted(case.record.silence.since for case in cases.values() if case.record.silence)
    last_heard = max((c.record.reported for c in cases.values() if c.node.answers), default=0)
    due = []
    for case, silence in sorted(waiting, key=lambda pair: pair[1].looked_at):
        first = bisect.bisect_left(starts, silence.since - _TOGETHER_SECONDS)
        together = bisect.bisect_right(starts, silence.since + _TOGETHER_SECONDS) - first
        is_incident = any(fault.incident for fault in case.record.faults.values())
        if last_heard <= silence.since:
            _spare(case, "No other node is heard, so the controller may be cut off.")
        elif is_incident or together >= brake.MANY or together > len(cases) / 2:
            _spare(case, "Many nodes failed at once.")
        elif run_is_alive:
            _spare(case, "Hosts are being changed.")
        elif room <= 0:
            _spare(case, f"The brake allows {rules.max_out} to reboot at once.")
        elif case.name in confirmed:
            room -= 1
            case.record.claim = Claim("healing", HEALER, case.now)
            case.record.cycled = case.now
            case.tell("cycled", None, "It is frozen, and gets one power cycle.")
        elif case.now - silence.looked_at >= rules.frozen_after:
            due.append(case.name)
    return due


def _long_silence(rules: Rules, case: Case) -> Silence | None:
    """Only where Slurm has given up the node's jobs, and no admin has yet to look at it."""
    record = case.record
    faults = record.draining_faults
    if record.cycled or not faults or any(fault.closed_by == "admin" for fault in faults):
        return None
    if not (record.silence and case.node.parked) or record.claim:
        return None
    is_long = case.now - record.silence.since >= max(rules.frozen_after, rules.interval)
    return record.silence if is_long else None


def _spare(case: Case, why: str) -> None:
    """Each reason is told once."""
    silence = case.record.silence
    if silence and why not in silence.spared_for:
        case.record.silence = replace(silence, spared_for=[*silence.spared_for[-4:], why])
        case.tell("spared", None, f"No power cycle. {why}")


def _give_up(case: Case, why: str) -> None:
    record = case.record
    if record.is_being_cycled:
        # The BMC may have acted all the same, so it is not asked again.
        record.claim = None
        case.tell("spared", None, f"The power cycle has failed. {why}")
    elif record.silence:
        record.silence = replace(record.silence, looked_at=case.now)
        _spare(case, why)
