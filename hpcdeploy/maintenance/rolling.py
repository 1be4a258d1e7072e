"""The one loop for whatever no job survives: drain, wait, act, check, resume.

It takes a canary first, then batches. A host that no scheduler has cannot be drained, and is only
waited for.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from hpcdeploy.agent.health import policy
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.maintenance import waiting
from hpcdeploy.maintenance.drains import Drains, drained_for, scheduler_host
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress

# Runs the quick checks on the given hosts, and gives those that fail.
Check = Callable[[Sequence[str]], list[Result]]


@dataclass(frozen=True)
class Pace:
    # After the canary. By default, a quarter of the hosts.
    batch: int | None = None
    wait: float = math.inf


class Action(Protocol):
    # What the nodes are drained with. A later run knows its own nodes by it.
    reason: str
    # What to do when the rollout has stopped.
    remedy: str

    def act(self, hosts: frozenset[str]) -> None:
        """They are empty by now."""

    def failed(self, hosts: Collection[str]) -> set[str]: ...

    def unfinished(self, hosts: Collection[str]) -> set[str]:
        """Those that are not ready to be checked."""


def batches(
    hosts: Collection[str], nodes: Mapping[str, Node], reason: str, size: int | None
) -> Iterator[list[str]]:
    """One canary, then the rest.

    The emptiest go first, and those that someone else took out of service last.
    """

    def turn(host: str) -> int:
        node = nodes.get(host)
        if node and node.reason:
            return 0 if node.reason == reason else 3
        return 2 if node and not node.idle else 1

    canary, *rest = sorted(hosts, key=lambda host: (turn(host), natural(host)))
    size = size or math.ceil(len(hosts) / 4)
    yield [canary]
    yield from (rest[start : start + size] for start in range(0, len(rest), size))


def faults(failures: Sequence[Result], hosts: Collection[str]) -> dict[str, Result]:
    """The first failure of each host. A partition that lacks its drained nodes is no fault."""
    own = [failure for failure in failures if failure.id != "scheduler.partitions"]
    return {name: failure for failure in reversed(own) for name in failure.hosts if name in hosts}


class Rolling:
    def __init__(
        self,
        cluster: Cluster,
        action: Action,
        pace: Pace,
        check: Check,
        progress: Progress,
        require_lock: Callable[[], None],
    ) -> None:
        self._cluster = cluster
        self._action = action
        self._pace = pace
        self._check = check
        self._progress = progress
        self._require_lock = require_lock
        host = scheduler_host(cluster)
        self.drains = Drains(cluster, host) if host else None
        self.drained: set[str] = set()
        self.resumed: set[str] = set()
        # The reasons of nodes that were out for a failed check. They get them back afterwards.
        self._borrowed: dict[str, str] = {}

    def _nodes(self, hosts: Collection[str]) -> dict[str, Node]:
        """The scheduler is asked only if it may have one of these, since it may be down."""
        known = self._cluster.hosts
        asked = any(h in self.drained or h not in known or known[h].has("compute") for h in hosts)
        return self.drains.nodes() if self.drains and asked else {}

    def roll(self, hosts: Collection[str]) -> None:
        """Raises Failure at the first batch in which a host fails."""
        if not hosts:
            return
        for batch in batches(hosts, self._nodes(hosts), self._action.reason, self._pace.batch):
            outside = self.empty(batch)
            self._action.act(frozenset(batch))
            self.return_to_service(batch, outside)
            self._stop_at_failures(batch)

    def empty(self, hosts: Collection[str]) -> set[str]:
        """Drains them and waits. Gives those that the scheduler does not have."""
        self._require_lock()
        nodes = {name: node for name, node in self._nodes(hosts).items() if name in hosts}
        outside = set(hosts) - nodes.keys()
        if self.drains and nodes:
            self._drain(self.drains, nodes)
            self._wait(partial(waiting.jobs_on, self.drains, nodes))
        known = self._cluster.hosts
        if with_gpus := [name for name in outside if name in known and known[name].group.spec.gpus]:
            self._wait(partial(waiting.gpu_work_on, self._cluster, with_gpus))
        self._require_lock()
        return outside

    def _wait(self, work: Callable[[], str]) -> None:
        waiting.wait_for(work, self._pace.wait, self._progress, self._require_lock)

    def _drain(self, drains: Drains, nodes: Mapping[str, Node]) -> None:
        # Healing would put such a node back in the middle of the change.
        borrowed = {name: node.reason for name, node in nodes.items() if policy.fault_of(node)}
        fresh = [name for name, node in nodes.items() if policy.may_drain(node) or name in borrowed]
        if fresh:
            self._progress.say(f"Draining {fold(fresh)}")
            drains.drain(dict.fromkeys(fresh, self._action.reason))
        self._borrowed |= borrowed
        self.drained |= {*fresh, *drained_for(self._action.reason, nodes)}

    def return_to_service(self, hosts: Collection[str], outside: Collection[str] = ()) -> None:
        """Checks and resumes those that this run or an earlier one drained, if they are finished.

        The hosts in `outside` are only checked.
        """
        action = self._action
        nodes = self._nodes(hosts)
        ours = drained_for(action.reason, nodes).intersection(hosts)
        # The others have left the scheduler, or an admin has taken them over.
        self.drained = (self.drained - set(hosts)) | ours
        finished = {*ours, *outside} - action.unfinished([*ours, *outside])
        found = {
            name: f"Slurm has it as invalid: {nodes[name].reason}."
            for name in hosts
            if name in nodes and nodes[name].invalid and name in ours
        }
        if self.drains and (back := finished & self._borrowed.keys()):
            self.drains.drain({name: self._borrowed.pop(name) for name in back})
            self.drained -= back
            finished -= back
        if finished:
            found |= self._faults(finished)
        if self.drains and (passed := (finished & ours) - found.keys()):
            # An admin may have given one a reason of their own during the checks.
            passed &= drained_for(action.reason, self.drains.nodes())
            self.drains.resume(passed)
            self.resumed |= passed
            self.drained -= passed
            self._progress.say(f"Resumed {fold(passed)}")
        if found:
            first = min(found, key=natural)
            message = f"The rollout stopped at {fold(found)}. {first}: {found[first]}"
            raise Failure(Problem("rollout", message, action.remedy))
        self._stop_at_failures(ours)

    def _faults(self, hosts: set[str]) -> dict[str, str]:
        if self.drains and not hosts.isdisjoint(self.drained):
            self.drains.settle(hosts & self.drained, lambda node: node.answers)
        # With the controller, so that a single host has a peer for the checks of the network.
        peer = {self._cluster.controller.name} if self._cluster.controller else set()
        names = sorted(hosts | (peer - self._action.unfinished(peer)), key=natural)
        return {
            name: f"{failure.id}: {failure.message} {failure.remedy or ''}".strip()
            for name, failure in faults(self._check(names), hosts).items()
        }

    def _stop_at_failures(self, hosts: Collection[str]) -> None:
        if failed := self._action.failed(hosts):
            message = f"The rollout stopped at {fold(failed)}."
            raise Failure(Problem("rollout", message, self._action.remedy))

    def warnings(self) -> list[Problem]:
        if not self.drained:
            return []
        remedy = (
            "The next run that finishes with them resumes them, "
            "unless they have another reason by then."
        )
        return [Problem("left-drained", f"Still drained: {fold(self.drained)}.", remedy, "warning")]
