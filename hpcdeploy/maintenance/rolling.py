"""The one loop for whatever no job survives: drain, wait, act, check, resume.

It takes a canary first, then batches. A host that no scheduler has cannot be drained, and is only
waited for.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from hpcdeploy.agent.healing import reasons
from hpcdeploy.agent.healing.observations import Claimed, Named, Observation, Released
from hpcdeploy.agent.healing.record import Record, Work
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.maintenance import proof, waiting
from hpcdeploy.maintenance.drains import Drains, scheduler_host
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress


@dataclass(frozen=True)
class Pace:
    # After the canary. By default, a quarter of the hosts.
    batch: int | None = None
    wait: float = math.inf
    # Whether a node's jobs have to end first. If not, it only takes no new ones meanwhile.
    empties: bool = True


class Action(Protocol):
    # What it claims nodes for. A later run knows its own nodes by it.
    work: Work
    # What to do when the rollout has stopped.
    remedy: str

    def act(self, hosts: frozenset[str]) -> None:
        """They are empty by now."""

    def failed(self, hosts: Collection[str]) -> set[str]: ...

    def unfinished(self, hosts: Collection[str]) -> set[str]:
        """Those that are not ready to be checked."""


def batches(
    hosts: Collection[str], nodes: Mapping[str, Node], work: Work, size: int | None
) -> Iterator[list[str]]:
    """One canary, then the rest.

    The emptiest go first, and those that someone else took out of service last.
    """

    def turn(host: str) -> int:
        node = nodes.get(host)
        if node and node.reason:
            return 0 if reasons.text_of(node) == reasons.OF_WORK[work] else 3
        return 2 if node and not node.idle else 1

    canary, *rest = sorted(hosts, key=lambda host: (turn(host), natural(host)))
    size = size or math.ceil(len(hosts) / 4)
    yield [canary]
    yield from (rest[start : start + size] for start in range(0, len(rest), size))


def _claimed(records: Mapping[str, Record], work: Work) -> set[str]:
    return {name for name, own in records.items() if own.claim and own.claim.work == work}


def _was_out(record: Record) -> bool:
    """Whether something other than the rollout keeps it out, and did so before."""
    assert record.claim
    older = (fault.since <= record.claim.since for fault in record.draining_faults)
    return bool(record.hold or record.window) or any(older)


class Rolling:
    def __init__(
        self,
        cluster: Cluster,
        action: Action,
        pace: Pace,
        check: proof.Check | None,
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
        # The nodes that this run, or a dead one with the same work, has a claim on.
        self.drained: set[str] = set()

    def _nodes(self, hosts: Collection[str]) -> dict[str, Node]:
        """The scheduler is asked only if it may have one of these, since it may be down."""
        known = self._cluster.hosts
        asked = any(h in self.drained or h not in known or known[h].has("compute") for h in hosts)
        return self.drains.nodes() if self.drains and asked else {}

    def roll(self, hosts: Collection[str]) -> None:
        """Raises Failure at the first batch in which a host fails."""
        if not hosts:
            return
        for batch in batches(hosts, self._nodes(hosts), self._action.work, self._pace.batch):
            outside = self.empty(batch)
            self._action.act(frozenset(batch))
            self.return_to_service(batch, outside)
            self._stop_at_failures(batch)

    def empty(self, hosts: Collection[str]) -> set[str]:
        """Drains them and waits. Gives those that the scheduler does not have."""
        self._require_lock()
        nodes = self._nodes(hosts).keys() & set(hosts)
        outside = set(hosts) - nodes
        if self.drains and nodes:
            self._progress.say(f"Draining {fold(nodes)}")
            self._wait(partial(self._claim, self.drains, nodes))
        known = self._cluster.hosts
        with_gpus = [name for name in outside if name in known and known[name].group.spec.gpus]
        if with_gpus and self._pace.empties:
            self._wait(partial(waiting.gpu_work_on, self._cluster, with_gpus))
        self._require_lock()
        return outside

    def _wait(self, work: Callable[[], str]) -> None:
        waiting.wait_for(work, self._pace.wait, self._progress, self._require_lock)

    def _claim(self, drains: Drains, nodes: Collection[str]) -> str:
        """What is still in the way. Each look also drains again a node that someone has resumed."""
        work = self._action.work
        records = drains.tell(Claimed(name, work) for name in nodes).records
        self.drained |= _claimed(records, work)
        if rebooting := _claimed(records, "healing"):
            return f"healing's reboot of {fold(rebooting)}"
        return waiting.jobs_on(drains, nodes) if self._pace.empties else ""

    def await_healing(self, out: Collection[str], changing: Collection[str]) -> None:
        """Healing starts no reboot while a run has the lock, but may have begun one before.

        It also records why the nodes in `out` are so: Slurm forgets the reason of a node that is
        only down, when a daemon restarts.
        """

        def rebooting(drains: Drains) -> str:
            names = _claimed(drains.tell(map(Named, out)).records, "healing") & set(changing)
            return f"healing's reboot of {fold(names)}" if names else ""

        if self.drains and out:
            self._wait(partial(rebooting, self.drains))

    def return_to_service(self, hosts: Collection[str], outside: Collection[str] = ()) -> None:
        """Checks and releases those that this run or an earlier one claimed, if they are finished.

        The hosts in `outside` are only checked.
        """
        action = self._action
        listed = self._nodes(hosts)
        nodes = listed.keys() & set(hosts)
        records: dict[str, Record] = {}
        began = 0.0
        if self.drains and nodes:
            ready = (nodes & self.drained) - action.unfinished(nodes)
            self.drains.wait_until(ready, lambda node: node.answers)
            settled = self.drains.tell(map(Named, nodes))
            records = settled.records
            began = settled.now
        ours = _claimed(records, action.work)
        # The others have left the scheduler.
        self.drained = (self.drained - set(hosts)) | ours
        finished = {*ours, *outside} - action.unfinished([*ours, *outside])
        told: list[Observation] = []
        found: dict[str, str] = {}
        if finished:
            results = proof.of_the_nodes(self._results(finished, records))
            told += proof.observed(results, finished & ours, began)
            blamable = {
                name for name in finished if name not in ours or not _was_out(records[name])
            }
            found = {
                name: f"{failure.id}: {failure.message} {failure.remedy or ''}".strip()
                for name, failure in proof.first_failures(results, blamable).items()
            }
        for name in ours:
            if listed[name].invalid and not _was_out(records[name]):
                found[name] = f"Slurm has it as invalid: {listed[name].reason}."
        self._release((finished & ours) - found.keys(), told)
        if found:
            first = min(found, key=natural)
            message = f"The rollout stopped at {fold(found)}. {first}: {found[first]}"
            raise Failure(Problem("rollout", message, action.remedy))
        self._stop_at_failures(ours)

    def _results(self, hosts: set[str], records: Mapping[str, Record]) -> list[Result]:
        if not self._check:
            return []
        # With the controller, so that a single host has a peer for the checks of the network.
        peer = {self._cluster.controller.name} if self._cluster.controller else set()
        names = sorted(hosts | (peer - self._action.unfinished(peer)), key=natural)
        return self._check(names, proof.had_by(records))

    def _release(self, names: set[str], told: list[Observation]) -> None:
        if not self.drains or not (names or told):
            return
        released = (Released(name, self._action.work) for name in names)
        records = self.drains.tell([*told, *released]).records
        self.drained -= names
        out = {name for name in names & records.keys() if records[name].is_out}
        if names - out:
            self._progress.say(f"Resumed {fold(names - out)}")
        if out:
            self._progress.say(f"Still out of service, for what `status` shows: {fold(out)}")

    def _stop_at_failures(self, hosts: Collection[str]) -> None:
        if failed := self._action.failed(hosts):
            message = f"The rollout stopped at {fold(failed)}."
            raise Failure(Problem("rollout", message, self._action.remedy))

    def warnings(self) -> list[Problem]:
        if not self.drained:
            return []
        remedy = "The next run that finishes with them resumes those that have no fault or hold."
        return [Problem("left-drained", f"Still drained: {fold(self.drained)}.", remedy, "warning")]
