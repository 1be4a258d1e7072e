"""What the commands that change hosts have in common: lock, plan, ask, record and roll out."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from hpcdeploy.agent.healing.observations import Missed
from hpcdeploy.agent.healing.questions import Overview
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.verdict import Had
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.wrapping import bulleted
from hpcdeploy.deploy import absent, history, identity, witnesses
from hpcdeploy.deploy.changes import Plan, planned, to_confirm
from hpcdeploy.deploy.lock import locked
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.maintenance import away
from hpcdeploy.maintenance.proof import Check
from hpcdeploy.operations import plan_words
from hpcdeploy.operations.changes import extent, folded
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.plan import PlanResult, look
from hpcdeploy.operations.selection import duration
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.parts import Part


@dataclass(frozen=True)
class ChangeOptions:
    yes: bool = False
    validate: bool = True
    batch: int | None = None
    wait: str | None = None


@dataclass
class ApplyResult(PlanResult):
    checks: list[Result] = field(default_factory=list)
    # Its id in the history.
    entry: int | None = None
    # Nodes that had missed an earlier run.
    caught_up: list[str] = field(default_factory=list)


class ChangeRun(contextlib.ExitStack):
    """Holds the cluster's lock."""

    def __init__(
        self,
        result: ApplyResult,
        listener: Listener,
        cluster: Cluster,
        command: str,
        options: ChangeOptions,
    ) -> None:
        super().__init__()
        if options.batch is not None and options.batch < 1:
            message = f"{options.batch} is out of range."
            raise BadInput(Problem("usage", message, "Give 1 or more.", path="--batch"))
        self._result = result
        self._listener = listener
        self._cluster = cluster
        self._command = command
        self.wait = duration("--wait", options.wait, math.inf)
        self.options = options
        # What the admin has agreed to already.
        self.agreed: Collection[str] = ()
        self._was_shown = False
        # From before the first change, so that a fault which this run causes is a surprise.
        self._overview: Overview | None = None
        # With a saved plan, this takes the place of the question. It raises for any other plan.
        self.require_reviewed: Callable[[Plan], None] | None = None

    def __enter__(self) -> Self:
        problems: list[Problem] = []
        self.lock = self.enter_context(
            locked(self._cluster, self._command, history.pattern(self._cluster), problems)
        )
        self._result.add(problems)
        return self

    def make(
        self,
        cluster: Cluster,
        parts: Sequence[Part],
        hosts: list[Host],
        state: Snapshot | None,
        adopt: Collection[str] = (),
        restores: int | None = None,
    ) -> None:
        result = self._result
        todays = None if restores else state
        made = look(result, self._listener, cluster, parts, hosts, adopt, todays)
        result.changes = folded(planned(made), "blocked")
        self._overview = self._overview or made.overview
        if made.refusals:
            raise BadInput(*made.refusals)
        if restores and made.closing:
            # A stored state cannot keep a partition for its jobs, and would be left half applied.
            raise BadInput(*(found for found in made.problems if found.code == "jobs-running"))
        if self.lock:
            deeds = [deed for deed in to_confirm(made) if deed not in self.agreed]
            if self.require_reviewed:
                self.require_reviewed(made)
            elif deeds and not self.options.yes:
                self._listener.confirm(bulleted("This plan", deeds), result.changes)
                self._was_shown = True
            limit = fold(host.name for host in hosts) if len(hosts) < len(cluster.hosts) else None
            recorder = history.Recorder(self._cluster, self.lock, self._command, limit, restores)
            self._note_absent(cluster, made)
            if result.changes:
                self._carry_out(cluster, made, recorder, state)
            else:
                recorder.begin(state, ())
                self._note_entry(recorder, made)
            recorder.end(_ending(result), result.unread)
            if state and not (made.releases.upgrade and made.releases.upgrade.begun):
                self._let_back(cluster, made)
        if any(change.status != "done" for change in result.changes):
            result.fail(1)
        elif made.releases.upgrade and made.releases.upgrade.begun:
            if self.require_reviewed:
                message = "The upgrade has ended. The file's other changes were not in the plan."
                result.add([Problem("plan-again", message, "Save and apply a new plan.")])
            else:
                self._go_on(partial(self.make, cluster, parts, hosts, state, adopt, restores))

    def _note_absent(self, cluster: Cluster, made: Plan) -> None:
        """Before the first change, since the run may die after that."""
        if made.overview.now:
            self._result.add(absent.note(cluster, made.missed))
        self._result.add(absent.access_that_stays(made))
        if not any(one.keeps_access for one in made.missed):
            earlier = away.keeping_access(made.overview.records) & made.away & made.excluded
            self._result.add(away.access_stays(earlier))

    def _let_back(self, cluster: Cluster, made: Plan) -> None:
        result = self._result
        left = {host for one in result.changes if one.status != "done" for host in one.hosts}
        result.caught_up += absent.let_back(cluster, made, left)

    def _go_on(self, make: Callable[[], None]) -> None:
        """With the changes that could not be planned in the middle of an upgrade."""
        result = self._result
        upgraded = result.changes
        result.problems[:] = [one for one in result.problems if one.code != "upgrade-begun"]
        try:
            make()
        finally:
            result.changes = [*upgraded, *result.changes]

    def _note_entry(self, recorder: history.Recorder, made: Plan) -> None:
        if recorder.entry:
            self._result.entry = recorder.entry.id
            witnesses.tell(self._cluster, recorder.entry.id, made.read, made.unreachable)

    def _carry_out(
        self, cluster: Cluster, made: Plan, recorder: history.Recorder, state: Snapshot | None
    ) -> None:
        from hpcdeploy.deploy import departures, supplies, upgrade
        from hpcdeploy.deploy.rollout import roll_out
        from hpcdeploy.maintenance.rolling import Pace

        assert self.lock
        result = self._result
        listener = self._listener
        listener.say(f"Applying {extent(result.changes)}")
        deeds = plan_words.costs(result.changes, result.consequences)
        deeds += plan_words.overwrites_and_grants(result.changes)
        if deeds and not self._was_shown:
            listener.say(bulleted("This plan", deeds))

        def fetch() -> None:
            result.add(supplies.fetch(cluster, made, listener, stored=self._command == "rollback"))

        # A download that fails leaves all as it was, unless access has to be taken back first.
        revokes = bool(made.revoking_on)
        if not revokes:
            fetch()
        changed = {host for change in result.changes for host in change.hosts}
        recorder.begin(state, (change.resource for change in result.changes), made.summary, changed)
        self._note_entry(recorder, made)
        if recorder.entry and made.new_cluster_id:
            recorder.store(identity.id_file(cluster), f"{made.new_cluster_id}\n".encode())
        if recorder.entry:
            recorder.entry.revoked = list(made.revoked)
        pace = Pace(self.options.batch, self.wait)
        check = self.check(cluster)
        outcome = roll_out(
            cluster, made, self.lock, pace, check, listener, fetch if revokes else None
        )
        if due := made.releases.upgrade:
            outcome = upgrade.after(outcome, cluster, due, pace, check, listener, self.lock.require)
        result.changes = folded(outcome.changes)
        result.unreachable += outcome.unreachable
        result.add(outcome.problems)
        # Those that were lost on the way, and those of which the scheduler could not be told.
        late = [Missed(name, name in made.revoking_on, True) for name in outcome.unreachable]
        result.warn(absent.note(cluster, late if made.overview.now else [*made.missed, *late]))
        if outcome.cut_short:
            if isinstance(outcome.cut_short, Failure):
                spared_jobs = outcome.cut_short.problems[0].code == "jobs-running"
                with contextlib.suppress(Failure):
                    recorder.end("held" if spared_jobs else "failed")
            raise outcome.cut_short
        retired = []
        if made.departed:
            retirement = departures.retire(cluster, made, listener, self.lock.require)
            retired = retirement.changes
            result.changes += folded(retired)
            result.add(retirement.problems)
        if recorder.entry and made.departed is not None:
            recorder.entry.all_retired = all(change.status == "done" for _, change in retired)

    def check(self, cluster: Cluster) -> Check | None:
        """For the hosts of a rollout."""
        return partial(self._check, cluster) if self.options.validate else None

    def _check(
        self, cluster: Cluster, names: Sequence[str], had: Mapping[str, Had]
    ) -> list[Result]:
        from hpcdeploy.operations.validate import quick_results

        self._listener.say(f"Checking {fold(names)}")
        checks = quick_results(cluster, cluster.select(names), self._listener, had=had)
        self._result.checks = [check for check in checks if check.status == "fail"]
        return checks

    def validate(self, cluster: Cluster, hosts: list[Host]) -> None:
        if self.options.validate:
            from hpcdeploy.operations.validate import check_hosts

            self._result.checks = check_hosts(
                self._result, self._listener, cluster, hosts, overview=self._overview
            )


def _ending(result: ApplyResult) -> history.Ending:
    statuses = {change.status for change in result.changes}
    if "failed" in statuses:
        return "failed"
    if "blocked" in statuses:
        return "held"
    return "partial" if result.unread else "done"
