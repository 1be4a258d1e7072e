"""What runs on the cluster, and what a change would do to it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import Running
from hpcdeploy.agent.schedulers.interface import Job, Node, SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.base.hostlist import fold
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.schedulers.interface import Edit, Impact
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.scheduler_folders import setup_of

_DAEMONS = Running(
    tuple(
        sorted(
            {n for s in SCHEDULERS.values() for n in (s.server_daemon, s.node_daemon, s.job_daemon)}
        )
    )
)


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
        self._setup = setup_of(cluster)
        self._on: dict[str, set[str]] = {}
        for host, own in answers.items() if cluster.spec.become else ():
            with contextlib.suppress(Unknown):
                self._daemons[host] = set(own[_DAEMONS])
        self._scheduler = scheduler = SCHEDULERS.get(cluster.scheduler)
        controller, servers = cluster.controller, cluster.with_role("controller")
        self._may_start_jobs = any(
            scheduler and self._may_run(host.name, scheduler.server_daemon) for host in servers
        )
        with contextlib.suppress(Unknown, SchedulerError):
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

    def of_stopping(self, hosts: Collection[str]) -> Impact:
        """Of a change that no job on these hosts survives."""
        own = self._scheduler
        for other in (other for other in SCHEDULERS.values() if other is not own):
            sign = other.job_daemon if other.idles_after_leaving else other.node_daemon
            if busy := [host for host in hosts if sign in self._daemons.get(host, ())]:
                remedy = (
                    "Take the hosts out of service, stop their daemon once they are empty, "
                    "and apply again."
                )
                what = (
                    f"would harm jobs on {fold(busy)}, "
                    f"and {other.title} is not the cluster file's scheduler"
                )
                return Impact(held=(what, remedy))
        if not own:
            return Impact()
        if self.nodes is not None:
            # No job can come to a node whose daemon does not run.
            drains = frozenset(
                h
                for h in hosts
                if h in self.nodes and (h in self._on or self._may_run(h, own.node_daemon))
            )
            return Impact(
                drains, frozenset(job for host in drains for job in self._on.get(host, ()))
            )
        signs = {own.job_daemon, *([own.node_daemon] if self._may_start_jobs else [])}
        if unsafe := [h for h in hosts if self._daemons.get(h, {own.node_daemon}) & signs]:
            remedy = (
                f"Mend {own.title}, or stop {own.server_daemon} and wait until no {own.job_daemon} "
                "is left there."
            )
            what = f"may harm jobs on {fold(unsafe)}, and {own.title} does not answer"
            return Impact(held=(what, f"{remedy} Then apply again."))
        return Impact()

    def of_edit(self, edit: Edit) -> Impact:
        """Of a change to one of the scheduler's files on the controller."""
        own = self._setup.impact(edit, self.jobs, self.nodes or self._daemons)
        stopping = self.of_stopping(own.drains)
        return Impact(
            stopping.drains, own.jobs | stopping.jobs, own.held or stopping.held, own.closing
        )
