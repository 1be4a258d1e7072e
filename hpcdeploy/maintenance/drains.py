"""Asks the scheduler about its nodes and jobs, and drains and resumes nodes."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import Job, Node, Scheduler, SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.remote.ask import Unknown, run_on
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.models.base import Role

T = TypeVar("T")
# How long a node has to answer the scheduler, after a reboot or once it is resumed.
_RETURN_SECONDS = 30


def drained_for(reason: str, nodes: Mapping[str, Node] | None) -> set[str]:
    return {name for name, node in (nodes or {}).items() if node.reason == reason}


def scheduler_host(cluster: Cluster) -> str | None:
    """Where the scheduler's commands are run. None if there is no scheduler."""
    roles: tuple[Role, ...] = ("controller", "login", "compute") if cluster.queue else ()
    return next((host.name for role in roles for host in cluster.with_role(role)), None)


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

    def drain(self, reasons: Mapping[str, str]) -> None:
        """Gives each node its reason, whatever it had. Ask the policy first."""
        alike: dict[str, list[str]] = {}
        for name, reason in reasons.items():
            alike.setdefault(reason, []).append(name)
        runs = [run for why, names in alike.items() for run in self._scheduler.drain(names, why)]
        if runs:
            self._run(f"drain {fold(reasons)}", runs, str)

    def resume(self, names: Collection[str]) -> None:
        if names:
            runs = self._scheduler.resume(sorted(names, key=natural))
            try:
                self._run(f"resume {fold(names)}", runs, str)
            except Failure:
                # Slurm refuses a node that is in service, and healing may have been quicker.
                nodes = self.nodes()
                if any(name not in nodes or nodes[name].reason for name in names):
                    raise
            self.settle(names, lambda node: node.healthy)

    def settle(self, names: Collection[str], ready: Callable[[Node], bool]) -> dict[str, Node]:
        """Gives all nodes, once these are ready or have had their time."""
        deadline = time.monotonic() + _RETURN_SECONDS
        while True:
            nodes = self.nodes()
            late = [name for name in names if name in nodes and not ready(nodes[name])]
            if not late or time.monotonic() > deadline:
                return nodes
            time.sleep(0.5)
