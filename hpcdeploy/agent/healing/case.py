"""One node during one decision: how each thing that is heard changes its record."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from hpcdeploy.agent.healing import reasons
from hpcdeploy.agent.healing.observations import (
    CaughtUp,
    Checked,
    Claimed,
    FromAdmin,
    HoldAsked,
    Missed,
    NodeReport,
    ResumeAsked,
    Switched,
)
from hpcdeploy.agent.healing.record import CRASH, OFFENDER, Behind, Claim, Fault, Hold, Record
from hpcdeploy.agent.health.events import HEALER, Event, timestamp
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.schedulers.interface import Node

# A node that has this many outages in a week is a repeat offender.
MOST_STRIKES = 3
WEEK = 7 * 86400


class Case:
    def __init__(self, name: str, before: Record, node: Node, now: float, heals: bool) -> None:
        self.name = name
        self.before = before
        self.record = before.copy()
        self.node = node
        self.now = now
        self.heals = heals
        self.is_listed_out = node.drained or bool(node.reason and not node.healthy)
        self.slurm_reboots_it = node.state.startswith("reboot") or node.state.endswith(("@", "^"))
        # A new load test, which is judged once all nodes have been heard.
        self.has_new_load = False
        self.resumed_by = ""
        self._events: list[Event] = []
        # Those that a check has closed, each with who ran it.
        self._passed: list[tuple[Fault, str]] = []
        # Who last changed whether it is out, and with what words it returns.
        self._by = HEALER
        self._farewell = ""
        # The hold that has ended, and who ended it.
        self._lifted: tuple[Hold, str] | None = None

    def hear_reservations(self, window: str, is_kept_off: bool) -> None:
        """`window` is the reason of the maintenance window that the node is in."""
        record = self.record
        if is_kept_off and not record.must_catch_up:
            # The record was lost, or could not be written.
            record.behind = replace(record.behind or Behind(self.now), in_service=False)
        # With no healer, nothing would note the window's end.
        record.window = window if self.heals else ""
        if record.window and not self.before.window:
            self.tell("drained", None, f"A maintenance window begins: {window}", cause="window")

    def end_window(self) -> None:
        """What still fails is a fault from now on."""
        record = self.record
        if record.window:
            return
        for fault in [fault for fault in record.faults.values() if fault.in_window]:
            record.faults[fault.check] = replace(fault, in_window=False, since=self.now)
            self.tell("failed", fault, fault.message)
        if self.before.window:
            self._farewell = "The maintenance window has ended."

    def keep_behind(self) -> None:
        record = self.record
        if record.behind and record.is_taken_out:
            record.behind = replace(record.behind, in_service=False)

    def hear_scheduler(self, run_is_alive: bool) -> None:
        """What was done to the node since the last decision, and not through one."""
        node = self.node
        record = self.record
        listed = reasons.text_of(node)
        if self.slurm_reboots_it and not node.drained:
            return
        if node.invalid:
            self._open(reasons.invalid(node), self.now, HEALER)
            record.shown = listed
        elif not self.is_listed_out:
            if record.shown and not node.reason:
                # With healing, nothing but its check closes a fault, so the node is drained again.
                self._lift(reasons.OUTSIDE, self.now, not self.heals, run_is_alive)
                record.shown = ""
        elif listed and not any(
            reasons.is_same(listed, ours) for ours in (record.shown, reasons.of(record))
        ):
            self._adopt(listed)

    def _adopt(self, listed: str) -> None:
        record = self.record
        found = reasons.read(listed, self.now)
        if listed in (reasons.BEHIND, reasons.WINDOW):
            pass
        elif isinstance(found, Hold):
            self._hold(found)
        elif isinstance(found, Claim):
            record.claim = record.claim or found
        elif found.check in (reasons.SILENT, CRASH) and record.claim:
            pass
        elif found.check == reasons.SILENT and not self.heals:
            # Slurm brings it back by itself.
            return
        elif found.check not in record.faults:
            self._open(found, self.now, HEALER)
        record.shown = listed

    def hear_report(self, report: NodeReport) -> None:
        record = self.record
        if report.at == record.reported:
            return
        if record.claim and record.claim.work == "healing":
            record.claim = None
            # A node that has taken the order reports no more in that boot.
            if report.boot == record.boot:
                record.faults = {c: replace(f, rebooted=False) for c, f in record.faults.items()}
        record.reported = report.at
        record.boot = report.boot
        record.had = report.had
        record.identity = report.identity or record.identity
        record.suspected = report.suspected
        if report.load and report.load != record.load:
            record.load = report.load
            self.has_new_load = True
        hook = record.faults.get(reasons.HOOK)
        if hook and hook.since == self.now and breaks_jobs(report.failed):
            # It was our own prolog that failed, and the node could not drain itself.
            del record.faults[reasons.HOOK]
            self._events = [event for event in self._events if event.check != reasons.HOOK]
        self.checked(report.at, report.passed, report.failed, whole=True)

    def checked(
        self,
        at: float,
        passed: Collection[str],
        failed: Collection[Fault],
        whole: bool = False,
        by: str = HEALER,
    ) -> None:
        """A fault that was seen after the checks began is not closed by them."""
        failing = {fault.check for fault in failed}
        is_sound = whole and self.node.answers and not self.node.invalid
        for fault in list(self.record.faults.values()):
            proofs = {
                "check": fault.check in passed,
                "node": is_sound,
                "empty node": is_sound and self.node.parked,
                "admin": False,
            }
            if proofs[fault.closed_by] and fault.check not in failing and at >= fault.last_seen:
                del self.record.faults[fault.check]
                if not fault.in_window:
                    self._passed.append((fault, by))
                self._by = by
        for fault in failed:
            braked = by == HEALER and fault.harm is not Harm.BREAKS_JOBS
            self._open(replace(fault, braked=braked), min(at, self.now), by)

    def _open(self, fault: Fault, seen: float, by: str) -> None:
        record = self.record
        known = record.faults.get(fault.check)
        if known:
            # The node's own word on a fault that only its reason has told of so far.
            is_new = known.since == self.now
            record.faults[fault.check] = replace(
                known,
                message=fault.message,
                harm=fault.harm,
                cure=fault.cure,
                closed_by=fault.closed_by,
                excused=known.excused or (is_new and fault.excused),
                last_seen=seen if is_new else max(seen, known.last_seen),
                braked=known.braked and fault.braked,
            )
        elif record.window:
            fault = replace(fault, since=self.now, last_seen=seen, excused=True, in_window=True)
            record.faults[fault.check] = fault
        else:
            # Somebody is working on a node that is claimed or held.
            excused = fault.excused or bool(record.claim or record.hold)
            fault = replace(fault, since=self.now, last_seen=seen, excused=excused)
            record.faults[fault.check] = fault
            self.tell("failed", fault, fault.message, by)
        if not fault.braked:
            self._by = by

    def hear(
        self,
        observation: FromAdmin,
        by: str,
        run_is_alive: bool,
    ) -> None:
        record = self.record
        claim = record.claim
        if isinstance(observation, Checked):
            self.checked(
                observation.at, observation.passed, observation.failed, observation.whole, by
            )
        elif isinstance(observation, HoldAsked):
            self._hold(Hold(observation.reason, by, self.now))
        elif isinstance(observation, ResumeAsked):
            unproved = any(fault.closed_by != "admin" for fault in record.faults.values())
            if not self.is_being_worked_on(run_is_alive) and (observation.force or not unproved):
                self._lift(by, observation.at, observation.force, run_is_alive)
                self.resumed_by = by
                if observation.force and record.behind:
                    record.behind = None
                    self.tell("waived", None, "It may lack changes of the cluster file.", by)
        elif isinstance(observation, Switched):
            self._switched(observation.on, by)
        elif isinstance(observation, Missed):
            self._miss(observation, by)
        elif isinstance(observation, CaughtUp):
            if record.behind:
                record.behind = None
                self._by = by
                self._farewell = "It is up to date."
                self.tell("updated", None, "It has caught up with the cluster file.", by)
        elif isinstance(observation, Claimed):
            # A run takes over a dead one's claim. Healing's has to end first.
            if not claim or claim.work not in ("healing", observation.work):
                record.claim = Claim(observation.work, by, self.now)
                self._by = by
        elif claim and claim.work == observation.work:
            record.claim = None
            self._by = by
            self._farewell = f"The {claim.work} is done."

    def _switched(self, on: bool, by: str) -> None:
        """Any other hold stays as it is."""
        hold = self.record.hold
        if not on and not hold:
            self._hold(Hold(reasons.SWITCHED_OFF, by, self.now))
        elif on and hold and hold.reason == reasons.SWITCHED_OFF:
            self._lifted = (hold, by)
            self.record.hold = None
            self._by = by
            self._farewell = "It is on, and passes its checks."

    def _miss(self, missed: Missed, by: str) -> None:
        known = self.record.behind or Behind(self.now, in_service=True)
        if not self.record.behind or missed.keeps_access > known.keeps_access:
            what = "an apply that takes access back" if missed.keeps_access else "an apply"
            self.tell("behind", None, f"It has missed {what}.", by)
        self.record.behind = Behind(
            since=known.since,
            keeps_access=known.keeps_access or missed.keeps_access,
            in_service=known.in_service and missed.in_service and self.node.healthy,
        )
        self._by = by

    def is_being_worked_on(self, run_is_alive: bool) -> bool:
        claim = self.record.claim
        return claim is not None and (run_is_alive or claim.work == "healing")

    def _hold(self, hold: Hold) -> None:
        earlier = reasons.of(self.record)
        self.record.hold = hold
        message = f"{hold.reason} (before: {earlier})" if earlier else hold.reason
        self.tell("drained", None, message, hold.by, "hold")

    def _lift(self, by: str, asked_at: float, force: bool, run_is_alive: bool) -> None:
        """What an admin's word closes."""
        record = self.record
        if record.hold and record.hold.since <= asked_at:
            self._lifted = (record.hold, by)
            record.hold = None
        if not self.is_being_worked_on(run_is_alive):
            record.claim = None
        for fault in list(record.faults.values()):
            if fault.closed_by == "admin" or force:
                del record.faults[fault.check]
                if fault.closed_by != "admin" and not fault.in_window:
                    self.tell("waived", fault, fault.message, by)
        if self.node.invalid:
            self._open(reasons.invalid(self.node), self.now, by)
        if force:
            record.best = None
        record.strikes = []
        self._by = by
        is_unchecked = force or by == reasons.OUTSIDE
        self._farewell = "Resumed with no checks." if is_unchecked else "It passes its checks."

    def count_strikes(self) -> None:
        """An outage counts when it ends, since only then is it known to be no incident."""
        record = self.record
        for fault, by in self._passed:
            is_the_nodes = not (fault.excused or fault.incident or fault.cure is Cure.CLEANUP)
            is_new_outage = not record.strikes or fault.since > record.strikes[-1]
            if by != HEALER or fault.braked or not is_the_nodes or not is_new_outage:
                continue
            record.strikes = [*(end for end in record.strikes if end > self.now - WEEK), self.now]
            if len(record.strikes) >= MOST_STRIKES:
                message = (
                    f"{len(record.strikes)} faults in a week. "
                    f"The last: {fault.check}: {fault.message}"
                )
                offence = Fault(OFFENDER, message, Harm.SLOWS_JOBS, closed_by="admin", braked=True)
                self._open(offence, self.now, HEALER)

    def tell(
        self,
        event: str,
        fault: Fault | None,
        message: str,
        by: str = HEALER,
        cause: str | None = None,
    ) -> None:
        check = fault.check if fault else None
        incident = fault.incident if fault else None
        self._events.append(
            Event(timestamp(self.now), self.name, event, check, by, message, cause, incident)
        )

    def story(self) -> list[Event]:
        """What happened, once all is decided."""
        before = self.before
        record = self.record
        passed = list(self._passed)
        was_out = before.is_out or self.is_listed_out
        returns = was_out and not record.is_out and bool(passed or self._farewell)
        # The fault that kept it out last is named by its return.
        last = passed.pop()[0] if returns and passed else None
        for fault, by in passed:
            self.tell("passed", fault, "It passes again.", by)
        if self._lifted and not returns:
            hold, by = self._lifted
            self.tell("released", None, f"The hold has ended: {hold.reason}", by)
        if before.window and not record.window and not returns:
            self.tell("released", None, f"The maintenance window has ended: {before.window}")
        if returns:
            self.tell("resumed", last, self._farewell or "It passes again.", self._by)
        elif record.is_out and not (before.is_out or record.hold or record.window):
            faults = [] if record.claim else record.draining_faults
            cause = "fault" if faults else "claim" if record.claim else "behind"
            self.tell("drained", next(iter(faults), None), reasons.of(record), self._by, cause)
        return self._events


def breaks_jobs(faults: Iterable[Fault]) -> list[Fault]:
    return [fault for fault in faults if fault.harm is Harm.BREAKS_JOBS]
