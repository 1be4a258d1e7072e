"""Asks the scheduler about its nodes and jobs, and tells the controller of its nodes."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import TypeVar

from hpcdeploy.agent.healing.controller import Settled
from hpcdeploy.agent.healing.observations import Observation
from hpcdeploy.agent.healing.questions import Settle
from hpcdeploy.agent.healing.rules import Place
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import Job, Node, Scheduler, SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.remote.ask import Unknown, ask, run_on
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.models.base import Role
from hpcdeploy.state.lock_hosts import admin, lock_hosts, place_of_records

T = TypeVar("T")
# How long a node has to answer the scheduler, after a reboot or once it is resumed.
_RETURN_SECONDS = 30
_WITH_COMMANDS: tuple[Role, ...] = ("controller", "login", "compute")


def scheduler_host(cluster: Cluster) -> str | None:
    """Where the scheduler's commands are run. None if there is no scheduler."""
    roles = _WITH_COMMANDS if cluster.queue else ()
    return next((host.name for role in roles for host in cluster.with_role(role)), None)


def record_keeper(cluster: Cluster) -> tuple[str, Place]:
    """Where the nodes' records are. None are kept where hpcdeploy may not write."""
    for name in lock_hosts(cluster)[:1]:
        if cluster.hosts[name].has(*_WITH_COMMANDS):
            return name, place_of_records(cluster)
    host = scheduler_host(cluster)
    assert host
    return host, replace(place_of_records(cluster), folder=None)


class Drains:
    """Each method raises Failure if the scheduler does not answer."""

    def __init__(self, cluster: Cluster, host: str) -> None:
        self._cluster = cluster
        self._host = host
        self._scheduler: Scheduler = SCHEDULERS[cluster.scheduler]

    def _run(self, doing: str, commands: Iterable[Run], read: Callable[[str], T]) -> T:
        try:
            return read("".join(run_on(self._cluster, self._host, *commands)))
        except (Unknown, SchedulerError) as error:
            message = f"Cannot {doing}: {str(error).rstrip('.')}."
            remedy = f"Mend {self._scheduler.title} on {self._host}, and run the command again."
            raise Failure(Problem("drain", message, remedy)) from None

    def nodes(self) -> dict[str, Node]:
        scheduler = self._scheduler
        return self._run(f"list {scheduler.title}'s nodes", [scheduler.nodes], scheduler.read_nodes)

    def jobs(self) -> list[Job]:
        scheduler = self._scheduler
        return self._run(f"list {scheduler.title}'s jobs", [scheduler.jobs], scheduler.read_jobs)

    def change(self, doing: str, commands: Iterable[Run]) -> None:
        effects.changing()
        self._run(doing, commands, str)

    def tell(self, observations: Iterable[Observation]) -> Settled:
        """The only way to drain or resume a node. Gives the records of those that were named."""
        host, place = record_keeper(self._cluster)
        question = Settle(place, tuple(observations), admin())
        effects.changing()
        remedy = f"Mend that on {host}, and run the command again."
        try:
            settled = ask(self._cluster, {host: [question]}).of(host)[question]
        except Unknown as error:
            names = fold({observation.host for observation in question.observations})
            message = f"Cannot drain or resume {names}: {str(error).rstrip('.')}."
            raise Failure(Problem("drain", message, remedy)) from None
        if settled.unwritten:
            message = (
                f"Cannot write {settled.unwritten}. "
                "Until then nodes are drained, and none is resumed."
            )
            raise Failure(Problem("node-record", message, remedy))
        if refused := [one for one in settled.refused if settled.records.keys() & set(one.hosts)]:
            raise Failure(Problem("drain", f"Cannot {refused[0].text}.", remedy))
        resumed = settled.records.keys() & set(settled.resumed)
        self.wait_until(resumed, lambda node: node.healthy or node.is_in_maintenance)
        return settled

    def wait_until(self, names: Collection[str], ready: Callable[[Node], bool]) -> None:
        """Or until they have had their time."""
        deadline = time.monotonic() + _RETURN_SECONDS
        while names and time.monotonic() < deadline:
            nodes = self.nodes()
            if all(ready(nodes[name]) for name in names if name in nodes):
                return
            time.sleep(1)
