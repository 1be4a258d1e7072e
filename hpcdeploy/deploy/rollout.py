"""Carries out a plan around the jobs: first what harms none, then the rest on drained nodes, a few
at a time.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from hpcdeploy.agent.hostlist import fold, natural
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.problems import Failure, Problem
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.deploy.changes import RESUME, Change, Pending, Plan
from hpcdeploy.deploy.drains import Drains, ours
from hpcdeploy.deploy.lock import Lock
from hpcdeploy.deploy.stages import Stages
from hpcdeploy.remote.ask import ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.parts import NEEDS
from hpcdeploy.state.progress import Progress

# Checks the given hosts, and gives each failure: its hosts, and what was found.
Validate = Callable[[Sequence[str]], list[tuple[Sequence[str], str]]]
_AGAIN = "Mend the cause and apply again, or run `hpcdeploy rollback`."


@dataclass(frozen=True)
class Pace:
    # After the canary. By default, a quarter of the nodes.
    batch: int | None = None
    wait: float = math.inf


@dataclass(frozen=True)
class Outcome:
    changes: list[tuple[str, Change]]
    unreachable: list[str]
    problems: list[Problem]
    # What ended the run early. The caller raises it once it has reported what was done.
    cut_short: KeyboardInterrupt | Failure | None


def roll_out(
    cluster: Cluster, plan: Plan, lock: Lock, pace: Pace, validate: Validate, progress: Progress
) -> Outcome:
    rollout, cut_short = _Rollout(cluster, plan, lock, pace, validate, progress), None
    try:
        rollout.run()
    except (KeyboardInterrupt, Failure) as error:
        cut_short = error
    stages, problems = rollout.stages, rollout.stages.problems()
    resumes = [
        (h, replace(RESUME, status="done" if h in rollout.resumed else "blocked"))
        for h in plan.to_resume
    ]
    if left := rollout.drained - rollout.resumed:
        remedy = (
            "The next run that finishes with them resumes them, "
            "unless they have another reason by then."
        )
        problems.append(Problem("left-drained", f"Still drained: {fold(left)}.", remedy, "warning"))
    return Outcome([*stages.changes(), *resumes], stages.lost(), problems, cut_short)


def batches(
    hosts: Collection[str], nodes: dict[str, Node], size: int | None
) -> Iterator[list[str]]:
    """One canary, then the rest.

    The emptiest go first, and those that someone else took out of service last.
    """
    mine = ours(nodes)

    def turn(host: str) -> tuple[int, list[str | int]]:
        node = nodes.get(host)
        return (
            0 if host in mine else 3 if not node or node.reason else 1 if node.idle else 2
        ), natural(host)

    canary, *rest = sorted(hosts, key=turn)
    size = size or math.ceil(len(hosts) / 4)
    yield [canary]
    yield from (rest[start : start + size] for start in range(0, len(rest), size))


class _Rollout:
    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        lock: Lock,
        pace: Pace,
        validate: Validate,
        progress: Progress,
    ) -> None:
        self._cluster, self._plan, self._lock, self._pace = cluster, plan, lock, pace
        self._validate, self._progress, self._drains = validate, progress, Drains(cluster, progress)
        self.stages = Stages(cluster, plan, progress, lock.require)
        own = (
            change
            for item in plan.pending
            if item.part.host == lock.host
            for change in item.changes.values()
        )
        lock.outlasts_reboot = any(change.cost == "reboot" for change in own)
        self.drained, self.resumed = set(plan.to_resume), set[str]()

    def run(self) -> None:
        plan, stages = self._plan, self.stages
        central = next((item for item in plan.pending if item.redefines), None)

        # What comes after a mount or a driver cannot go before it. Only the controller serves all
        # nodes.
        later = {
            (i.part.host, i.part.stage) for i in plan.pending if i.rolls and i.part.stage != "base"
        }

        def waits(item: Pending) -> bool:
            host, stage = item.part.host, item.part.stage
            follows = stage != "controller" and any(
                (host, needed) in later for needed in NEEDS[stage]
            )
            return item.rolls or follows or stage == "cleanup"

        def needs_central(item: Pending) -> bool:
            return bool(central) and (item.part.stage == "controller" or item.needs_controller)

        stages.run(lambda item: not waits(item) and not needs_central(item))
        if central and not stages.blocks(central):
            self._redefine(central.redefines)
            stages.run(lambda item: item.follows_scheduler and not waits(item))
        rolling = {item.part.host for item in plan.pending if item.rolls and not stages.holds(item)}
        self._return_to_service(plan.read - rolling)
        for batch in batches(rolling, self._drains.nodes(), self._pace.batch) if rolling else ():
            self._roll(frozenset(batch))
        # Not while a change that was held, or a mount that is left, may still need what goes.
        unmounted = all(
            c.status == "done" for _, c in stages.changes(["mounts"]) if c.action == "remove"
        )
        if unmounted and not any(item.held for item in plan.pending):
            stages.run(lambda item: item.part.stage == "cleanup")

    def _roll(self, batch: frozenset[str]) -> None:
        self._empty(batch)
        # What failed there may have lacked the change that comes now.
        self.stages.forgive(batch)
        self.stages.run(lambda item: item.part.host in batch and item.part.stage != "cleanup")
        self._return_to_service(batch)
        self._stop_at_failures(batch)

    def _stop_at_failures(self, hosts: Collection[str]) -> None:
        if failed := self.stages.failed(hosts):
            raise Failure(Problem("rollout", f"The rollout stopped at {fold(failed)}.", _AGAIN))

    def _empty(self, hosts: Collection[str]) -> None:
        self._lock.require()
        self.drained |= self._drains.drain(hosts)
        self._drains.wait(hosts, self._pace.wait, self._lock.require)
        self._lock.require()

    def _redefine(self, nodes: frozenset[str]) -> None:
        """The controller has one file for all nodes, so these go together."""
        self._empty(nodes)
        # An old slurmd would report its old hardware to the new controller, which then marks the
        # node invalid.
        restarting = {
            item.part.host for item in self._plan.pending if "service:slurmd" in item.changes
        }
        stopping = (nodes & restarting) - self.stages.failed(nodes)
        ask(self._cluster, {host: [Run("systemctl stop slurmd", 60)] for host in stopping})
        # A node's MIG instances change with its definition.
        self.stages.run(lambda item: item.part.host in nodes and item.part.stage == "drivers")
        self.stages.run(lambda item: not item.rolls and item.part.stage in ("controller", "nodes"))
        self.drained &= set(self._cluster.hosts)

    def _return_to_service(self, hosts: Collection[str]) -> None:
        """Those that were drained here, by this run or an earlier one, and have all their changes."""
        if not self.drained and not self._plan.slurm_was_silent:
            return
        try:
            nodes = self._drains.nodes()
        except Failure:
            if self.drained:
                raise
            return
        self.drained |= ours(nodes).intersection(hosts)
        # A controller that starts on another state folder has forgotten them.
        self.drained -= {
            name for name, node in nodes.items() if node.healthy and not node.reason
        } - self.resumed
        mine = self.drained.intersection(hosts, nodes) - self.resumed
        found = {
            name: f"Slurm has it as invalid: {nodes[name].reason}."
            for name in mine
            if nodes[name].invalid
        }
        if ready := sorted(ours(nodes) & mine - self.stages.unfinished(mine), key=natural):
            # With the controller, so that a single node has a peer for the checks of the network.
            peer = {self._cluster.controller.name} if self._cluster.controller else set()
            failures = self._validate(
                [*ready, *(peer & self._plan.read - self.stages.unfinished(peer))]
            )
            found |= {
                name: what for names, what in reversed(failures) for name in names if name in ready
            }
            self.resumed |= self._drains.resume([name for name in ready if name not in found])
        if found:
            first = min(found, key=natural)
            raise Failure(
                Problem(
                    "rollout",
                    f"The rollout stopped at {fold(found)}. {first}: {found[first]}",
                    _AGAIN,
                )
            )
        self._stop_at_failures(mine)
