"""Acts on the nodes' reports. A timer runs it on the controller, and it ends at once."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health import events, policy, reports
from hpcdeploy.agent.health.events import Event
from hpcdeploy.agent.health.reports import ExtraField, NodeReport
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import Node, SchedulerError
from hpcdeploy.agent.schedulers.slurm import Slurm
from hpcdeploy.base.hostlist import natural

_CURED_BY_A_RESET = ("gpu.count", "gpu.driver", "gpu.xid", "gpu.ecc", "gpu.nvlink")


@dataclass(frozen=True)
class Rules:
    folder: str
    max_out: int
    reboot: bool
    # Nodes that others depend on, as a controller or a file server.
    never_rebooted: tuple[str, ...] = ()


@dataclass(frozen=True)
class Decision:
    host: str
    # Each is what happened, the check and a message.
    events: tuple[tuple[str, str | None, str], ...]
    drain: str | None = None
    resume: bool = False
    # What takes the place of the node's report.
    report: NodeReport = reports.NONE


def decide(
    rules: Rules,
    nodes: Mapping[str, Node],
    reported: Mapping[str, NodeReport],
    past: Sequence[Event],
    now: float,
) -> Iterator[Decision]:
    room = policy.room(nodes.values(), rules.max_out)
    for name in sorted(reported.keys() & nodes.keys(), key=natural):
        node = nodes[name]
        report = reported[name]
        own = [event for event in past if event.host == name]
        is_retested = policy.awaits_retest(node) and node.parked
        # A node that crashed is out already, and gets the reason that the check has found.
        crashed = node.reason == policy.CRASHED and report.kind == reports.STILL_FAILS
        fails = report.kind in (reports.FAILS, reports.HELD) and policy.may_drain(node)
        if fails and not room:
            yield from _held(name, report, rules)
        elif crashed or fails:
            room = max(room - 1, 0)
            yield _drained(name, report, own, now)
        elif report.kind == reports.PASSES and is_retested and node.answers:
            yield _resumed(name, node, own, now)
        elif report.kind == reports.STILL_FAILS and is_retested:
            yield from _rebooted(name, report, own, rules)


def _held(name: str, report: NodeReport, rules: Rules) -> Iterator[Decision]:
    if report.kind != reports.HELD:
        why = f"Left in service: the brake allows {rules.max_out} out."
        told = (("failed", report.check, report.message), ("held", report.check, why))
        yield Decision(name, told, report=report._replace(kind=reports.HELD))


def _offence(own: Sequence[Event], now: float, last: str) -> str | None:
    """The reason for a node that has just failed once too often."""
    times = events.strikes(own, now) + 1
    text = f"{times} faults in a week. The last: {last}"
    return policy.offender_reason(text) if times >= events.MOST_STRIKES else None


def _drained(name: str, report: NodeReport, own: Sequence[Event], now: float) -> Decision:
    reason = _offence(own, now, f"{report.check}: {report.message}")
    reason = reason or policy.reason(report.check, report.message)
    told = [("drained", report.check, reason)]
    if report.kind != reports.HELD:
        told.insert(0, ("failed", report.check, report.message))
    return Decision(name, tuple(told), drain=reason)


def _resumed(name: str, node: Node, own: Sequence[Event], now: float) -> Decision:
    if fault := policy.fault_of(node):
        return Decision(name, (("resumed", fault.check, "It passes again."),), resume=True)
    crash = ("failed", events.CRASH, "It rebooted unexpectedly.")
    if reason := _offence(own, now, crash[2]):
        return Decision(name, (crash, ("drained", None, reason)), drain=reason)
    return Decision(name, (crash, ("resumed", events.CRASH, "It passes its checks.")), resume=True)


def _rebooted(
    name: str, report: NodeReport, own: Sequence[Event], rules: Rules
) -> Iterator[Decision]:
    last = next((e.event for e in reversed(own) if e.event in ("drained", "rebooted")), None)
    may_help = report.check in _CURED_BY_A_RESET and last != "rebooted"
    if rules.reboot and may_help and name not in rules.never_rebooted:
        told = (("rebooted", report.check, "A reset may cure it."),)
        yield Decision(name, told, report=NodeReport(reports.REBOOT))


def _run(command: Run) -> str:
    output = command.answer()
    if output.code:
        raise SchedulerError(output.gist())
    return output.out


def _carry_out(decision: Decision, extra: ExtraField, folder: str) -> None:
    host = decision.host
    commands: list[Run] = []
    if decision.drain:
        commands += Slurm().drain([host], decision.drain)
    if decision.resume:
        commands += Slurm().resume([host])
    for command in commands:
        _run(command)
    # Before the report changes, so that a reboot is never ordered and not recorded.
    now = events.timestamp()
    events.append(
        folder,
        [Event(now, host, e, check, events.HEALER, text) for e, check, text in decision.events],
    )
    _run(reports.writing(host, ExtraField(extra.foreign, decision.report)))


def main(rules: Rules) -> int:
    try:
        extras = reports.read(_run(reports.listing()))
        if reported := {name: extra.report for name, extra in extras.items() if extra.report.kind}:
            nodes = Slurm().read_nodes(_run(Slurm.nodes))
            for decision in decide(rules, nodes, reported, events.read(rules.folder), time.time()):
                _carry_out(decision, extras[decision.host], rules.folder)
    except (SchedulerError, TimeoutError) as error:
        # The next run tries again. A failed unit would make the host look broken.
        print(f"<4>Slurm does not answer: {error}")
    return 0
