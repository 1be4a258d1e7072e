"""Takes hosts to the declared Slurm: the controllers, the nodes with a canary first, the logins.

Each host works through its phases by itself, and writes down how far it is. This only says when.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from hpcdeploy.agent.healing.record import Work
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.slurm_upgrade import steps
from hpcdeploy.agent.slurm_upgrade.control import UNIT, Begin, Sighting, Watch
from hpcdeploy.agent.slurm_upgrade.order import PUT_BACK, UNDONE, Order, Progress
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.deploy.changes import Status, upgrade_changes
from hpcdeploy.deploy.rollout import RolloutResult
from hpcdeploy.maintenance.proof import Check
from hpcdeploy.maintenance.rolling import Pace, Rolling
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.remote.packer import pack
from hpcdeploy.schedulers.releases import Upgrade
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import progress as shown

_DONE = "done"
# How often a host's unit is started, should it keep dying.
_TRIES = 3
_JOB_CHECKS = ("scheduler.job", "scheduler.container")
_AGAIN = "Mend the cause, and apply again."


def _doing(order: Order, progress: Progress) -> str | None:
    """None for a phase in which this host has nothing to do."""
    daemons = " and ".join(daemon.unit for daemon in order.daemons)
    return {
        "fetch": f"fetching Slurm {progress.new}",
        "dump": order.database and "dumping the accounting database",
        "stop": order.state and "stopping the controller and saving its state",
        "install": f"installing Slurm {progress.new}",
        "convert": order.database and "converting the accounting database",
        "start": daemons and f"starting {daemons}",
        _DONE: f"has Slurm {progress.new}",
        PUT_BACK: f"putting Slurm {progress.old} back",
        UNDONE: f"has Slurm {progress.old} again",
    }[progress.phase] or None


def after(
    rollout: RolloutResult,
    cluster: Cluster,
    upgrade: Upgrade,
    pace: Pace,
    check: Check | None,
    progress: shown.Progress,
    require_lock: Callable[[], None],
) -> RolloutResult:
    """The upgrade is the last of a run's changes, so the others are made under the old release."""
    upgrading = Upgrading(cluster, upgrade, check, progress, require_lock)
    rolling = Rolling(
        cluster, upgrading, replace(pace, empties=False), check, progress, require_lock
    )
    problems = []
    cut_short = rollout.cut_short
    is_ready = all(change.status == "done" for _, change in rollout.changes)
    if cut_short or (upgrade.controller and not is_ready):
        message = f"The upgrade to Slurm {upgrade.release} waits for the other changes."
        problems.append(Problem("blocked", message, "Apply again."))
    else:
        try:
            upgrading.run(rolling.roll)
        except (KeyboardInterrupt, Failure) as error:
            cut_short = error
    statuses = upgrading.statuses()
    changes = [
        (host, replace(change, status=statuses[host]))
        for host, change in upgrade_changes(upgrade).items()
    ]
    return replace(
        rollout,
        changes=[*rollout.changes, *changes],
        problems=[*rollout.problems, *problems, *rolling.warnings()],
        cut_short=cut_short,
    )


class Upgrading:
    """Also the action of the rolling loop, which claims each node while its turn lasts."""

    work: Work = "apply"
    remedy = _AGAIN

    def __init__(
        self,
        cluster: Cluster,
        upgrade: Upgrade,
        check: Check | None,
        progress: shown.Progress,
        require_lock: Callable[[], None],
    ) -> None:
        self._cluster = cluster
        self._upgrade = upgrade
        self._check = check
        self._shown = progress
        self._require_lock = require_lock
        self._progress: dict[str, Progress] = {}
        # Why a host's progress is not known.
        self._lost: dict[str, str] = {}

    def run(self, roll: Callable[[Collection[str]], None]) -> None:
        """`roll` calls `act` for the canary, and then for batches. Raises Failure."""
        upgrade = self._upgrade
        if upgrade.called_off:
            self._carry([upgrade.controller] if upgrade.controller else [], UNDONE)
            self._stop_at_failures(upgrade.old)
            self._carry(upgrade.old.keys() - {upgrade.controller}, UNDONE)
        else:
            self._controllers()
            try:
                roll(upgrade.nodes)
            except Failure:
                # The hosts' own account says more than that of the loop.
                self._stop_at_failures(upgrade.nodes)
                raise
            self._carry(upgrade.logins, _DONE)
        self._stop_at_failures(upgrade.old)

    def _controllers(self) -> None:
        first = self._upgrade.controller
        standbys = self._upgrade.standbys
        if first:
            # They stop first, or one would take over with the old release.
            self._carry(standbys, "install")
            if not self.failed(standbys):
                self._carry([first], _DONE)
            own = self._progress.get(first)
            if first not in self._lost and (not own or own.phase == UNDONE):
                failed = self._problems([first, *standbys])
                self._carry(set(standbys).difference(self.failed(standbys)), UNDONE)
                raise Failure(*failed)
            self._stop_at_failures([first])
        self._carry(standbys, _DONE)
        self._stop_at_failures(standbys)

    def act(self, hosts: frozenset[str]) -> None:
        if len(before := self._progress.keys() & set(self._upgrade.nodes)) == 1:
            self._try_a_job(*before)
        self._carry(hosts, _DONE)

    def _try_a_job(self, canary: str) -> None:
        """None could start while it was claimed. A canary that is busy is not tried."""
        for result in self._check([canary], {}) if self._check else ():
            if result.status == "fail" and result.id in _JOB_CHECKS:
                message = f"The upgrade stopped at {canary}. {result.message}"
                remedy = f"Drain {canary}, mend the cause, and apply again."
                raise Failure(Problem("slurm-upgrade", message, remedy))

    def failed(self, hosts: Collection[str]) -> set[str]:
        errors = {host for host, own in self._progress.items() if own.error}
        return (errors | self._lost.keys()).intersection(hosts)

    def unfinished(self, hosts: Collection[str]) -> set[str]:
        """A node that was put back is as fit for jobs as it was before."""
        over = {host for host, own in self._progress.items() if own.is_over}
        return (self._upgrade.old.keys() - over | self._lost.keys()).intersection(hosts)

    def statuses(self) -> dict[str, Status]:
        goal = UNDONE if self._upgrade.called_off else _DONE
        found: dict[str, Status] = dict.fromkeys(self._upgrade.old, "blocked")
        found |= {host: "done" for host, own in self._progress.items() if own.phase == goal}
        return found | dict.fromkeys(self.failed(found), "failed")

    def _carry(self, hosts: Collection[str], goal: str) -> None:
        """Until each host has come to the start of that phase, or has failed."""
        self._require_lock()
        begin = self._beginning(hosts, goal)
        tries = dict.fromkeys(hosts, 1)
        questions: Mapping[str, Question[Sighting]] = {host: begin(host) for host in hosts}
        while questions:
            following: dict[str, Question[Sighting]] = {}
            for host, seen in self._ask(questions).items():
                own = self._progress[host]
                if seen.running:
                    following[host] = Watch(self._upgrade.orders[host].folder, own.phase)
                elif own.is_over or own.error or own.phase == goal:
                    continue
                elif tries[host] < _TRIES:
                    tries[host] += 1
                    following[host] = begin(host)
                else:
                    self._lost[host] = f"its unit keeps ending; see `journalctl -u {UNIT}`"
            questions = following

    def _beginning(self, hosts: Collection[str], goal: str) -> Callable[[str], Begin]:
        upgrade = self._upgrade
        packed = pack(Order.__module__, steps.__name__)
        orders = {upgrade.orders[host] for host in hosts}
        programs = {order: f"{packed}sys.exit(main({order!a}, {goal!r}))\n" for order in orders}

        def begin(host: str) -> Begin:
            order = upgrade.orders[host]
            anew = host not in upgrade.begun and host not in self._progress
            return Begin(
                host, order.folder, upgrade.old[host], order.release, programs[order], anew
            )

        return begin

    def _ask(self, questions: Mapping[str, Question[Any]]) -> dict[str, Sighting]:
        """It also says what has changed."""
        asked = ask(self._cluster, {host: [question] for host, question in questions.items()})
        sightings = {}
        news: dict[str, list[str]] = defaultdict(list)
        for host, question in questions.items():
            try:
                seen: Sighting = asked.of(host)[question]
            except Unknown as error:
                self._lost[host] = str(error).rstrip(".")
                continue
            assert seen.progress
            before = self._progress.get(host)
            self._progress[host] = seen.progress
            sightings[host] = seen
            doing = _doing(self._upgrade.orders[host], seen.progress)
            is_news = not before or before.phase != seen.progress.phase
            if doing and is_news and (seen.running or seen.progress.is_over):
                news[doing].append(host)
        for doing, hosts in news.items():
            self._shown.say(f"[upgrade] {fold(hosts)}: {doing}")
        return sightings

    def _stop_at_failures(self, hosts: Collection[str]) -> None:
        if problems := self._problems(hosts):
            raise Failure(*problems)

    def _problems(self, hosts: Collection[str]) -> list[Problem]:
        alike: dict[tuple[str, str], list[str]] = defaultdict(list)
        for host in sorted(self.failed(hosts), key=natural):
            alike[" ".join(self._account(host)), self._remedy(host)].append(host)
        return [
            Problem("slurm-upgrade", f"{fold(names)}: {what}", remedy)
            for (what, remedy), names in alike.items()
        ]

    def _account(self, host: str) -> Iterator[str]:
        if host in self._lost:
            yield f"It is not known how far the upgrade has come: {self._lost[host]}."
            return
        own = self._progress[host]
        yield f"The upgrade to Slurm {own.new} failed: {own.error}."
        if own.phase == UNDONE:
            yield f"It has Slurm {own.old}, as before."
        elif own.phase == PUT_BACK:
            yield f"Slurm {own.old} is not back yet, and its daemons may be stopped."
        else:
            yield f"The controller has started on {own.new}, so nothing was put back."

    def _remedy(self, host: str) -> str:
        if host in self._lost:
            return "The host goes on by itself, if it can. Apply again."
        return _AGAIN
