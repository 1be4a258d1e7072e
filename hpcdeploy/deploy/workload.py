"""What runs on the cluster, and what a change would do to it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hpcdeploy.agent.hostlist import fold
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import Running
from hpcdeploy.agent.schedulers.interface import Job, Node, Refused, job_list
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.schedulers.slurm import changes as slurm_changes
from hpcdeploy.schedulers.slurm.changes import Conf
from hpcdeploy.spec.cluster import Cluster

_DAEMONS = Running(
    tuple(
        sorted(
            {n for s in SCHEDULERS.values() for n in (s.server_daemon, s.node_daemon, s.job_daemon)}
        )
    )
)


@dataclass(frozen=True)
class Harm:
    # The nodes that must be empty first.
    drains: frozenset[str] = frozenset()
    jobs: frozenset[str] = frozenset()
    # Why the change cannot be made safe, and the remedy.
    held: tuple[str, str] | None = None

    def __or__(self, other: "Harm") -> "Harm":
        return Harm(self.drains | other.drains, self.jobs | other.jobs, self.held or other.held)


def questions(cluster: Cluster, host: str) -> Iterator[Question[Any]]:
    # Without root, nothing that could harm a job is managed.
    if cluster.spec.become:
        yield _DAEMONS
        if (own := SCHEDULERS.get(cluster.scheduler)) and cluster.hosts[host] is cluster.controller:
            yield from (own.nodes, own.jobs)


class Workload:
    def __init__(self, cluster: Cluster, answers: Mapping[str, Answers]) -> None:
        self._daemons: dict[str, set[str]] = {}
        # None where the scheduler does not answer.
        self.nodes: dict[str, Node] | None = None
        self.jobs: list[Job] = []
        self._on: dict[str, set[str]] = {}
        for host, own in answers.items() if cluster.spec.become else ():
            with contextlib.suppress(Unknown):
                self._daemons[host] = set(own[_DAEMONS])
        self._scheduler = scheduler = SCHEDULERS.get(cluster.scheduler)
        controller, servers = cluster.controller, cluster.with_role("controller")
        self._may_start_jobs = any(
            scheduler and self._may_run(host.name, scheduler.server_daemon) for host in servers
        )
        with contextlib.suppress(Unknown, Refused):
            if (
                scheduler
                and controller
                and cluster.spec.become
                and (said := answers.get(controller.name))
            ):
                nodes, jobs = said[scheduler.nodes], said[scheduler.jobs]
                if not nodes.code and not jobs.code:
                    self.nodes, self.jobs = (
                        scheduler.read_nodes(nodes.out),
                        scheduler.read_jobs(jobs.out),
                    )
        for job in self.jobs:
            for name in job.nodes:
                self._on.setdefault(name, set()).add(job.id)

    def _may_run(self, host: str, daemon: str) -> bool:
        return daemon in self._daemons.get(host, {daemon})

    def of_stopping(self, hosts: Collection[str]) -> Harm:
        """Of a change that no job on these hosts survives."""
        own = self._scheduler
        for other in (other for other in SCHEDULERS.values() if other is not own):
            # A slurmd alone is what a cluster has that is leaving Slurm.
            sign = other.job_daemon if other is SCHEDULERS["slurm"] else other.node_daemon
            if busy := [host for host in hosts if sign in self._daemons.get(host, ())]:
                remedy = (
                    "Take the hosts out of service, stop their daemon once they are empty, "
                    "and apply again."
                )
                what = (
                    f"would harm jobs on {fold(busy)}, "
                    f"and {other.title} is not the cluster file's scheduler"
                )
                return Harm(held=(what, remedy))
        if not own:
            return Harm()
        if self.nodes is not None:
            # No job can come to a node whose daemon does not run.
            drains = frozenset(
                h
                for h in hosts
                if h in self.nodes and (h in self._on or self._may_run(h, own.node_daemon))
            )
            return Harm(drains, frozenset(job for host in drains for job in self._on.get(host, ())))
        signs = {own.job_daemon, *([own.node_daemon] if self._may_start_jobs else [])}
        if unsafe := [h for h in hosts if self._daemons.get(h, {own.node_daemon}) & signs]:
            remedy = (
                f"Mend {own.title}, or stop {own.server_daemon} and wait until no {own.job_daemon} "
                "is left there."
            )
            what = f"may harm jobs on {fold(unsafe)}, and {own.title} does not answer"
            return Harm(held=(what, f"{remedy} Then apply again."))
        return Harm()

    def of_slurm_conf(self, old: Conf, new: Conf) -> Harm:
        if keys := slurm_changes.changed(old, new, "empty_queue"):
            lost, what = self.jobs, f"another {keys[0]} makes Slurm forget"
            remedy = "Let the queue run empty, and apply again."
        else:
            lost = [job for job in self.jobs if not set(job.partitions) <= new.partitions]
            gone = sorted({name for job in lost for name in job.partitions} - new.partitions)
            what = f"without the partition {', '.join(gone)} Slurm cancels"
            remedy = (
                "Close it with `scontrol update PartitionName=NAME State=DRAIN`, wait for them, "
                "and apply again."
            )
        harm = self.of_stopping(slurm_changes.redefined(old, new, self.nodes or ()))
        if lost:
            ids = [job.id for job in lost]
            return (
                Harm(jobs=frozenset(ids), held=(f"must wait: {what} {job_list(ids)}", remedy))
                | harm
            )
        return harm

    def of_gres_conf(self, old: str, new: str) -> Harm:
        return self.of_stopping(slurm_changes.other_devices(old, new, self.nodes or self._daemons))
