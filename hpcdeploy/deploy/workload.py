"""What runs on the cluster, and what a change would do to it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hpcdeploy.hostlist import fold
from hpcdeploy.probe.question import Question
from hpcdeploy.probe.system import Running
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.schedulers import slurm, slurm_changes
from hpcdeploy.schedulers.slurm_changes import Conf
from hpcdeploy.spec.cluster import Cluster

_OTHER_DAEMONS = frozenset({"pbs_mom", "sge_execd"})
_DAEMONS = Running(("slurmctld", "slurmd", "slurmstepd", *sorted(_OTHER_DAEMONS)))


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
        if cluster.scheduler == "slurm" and cluster.hosts[host] is cluster.controller:
            yield from (slurm.NODES, slurm.JOBS)


class Workload:
    def __init__(self, cluster: Cluster, answers: Mapping[str, Answers]) -> None:
        self._daemons: dict[str, set[str]] = {}
        # None where Slurm does not answer.
        self.nodes: dict[str, slurm.Node] | None = None
        self._jobs: list[slurm.Job] = []
        self._on: dict[str, set[str]] = {}
        for host, own in answers.items() if cluster.spec.become else ():
            with contextlib.suppress(Unknown):
                self._daemons[host] = set(own[_DAEMONS])
        controller = cluster.controller.name if cluster.controller and cluster.scheduler == "slurm" else None
        self._may_start_jobs = bool(controller) and "slurmctld" in self._daemons.get(controller or "", {"slurmctld"})
        with contextlib.suppress(Unknown):
            if cluster.spec.become and (said := answers.get(controller or "")):
                nodes, jobs = said[slurm.NODES], said[slurm.JOBS]
                if not nodes.code and not jobs.code:
                    self.nodes, self._jobs = slurm.read_nodes(nodes.out), slurm.read_jobs(jobs.out)
        for job in self._jobs:
            for name in job.nodes:
                self._on.setdefault(name, set()).add(job.id)

    def of_stopping(self, hosts: Collection[str]) -> Harm:
        """Of a change that no job on these hosts survives."""
        if others := [host for host in hosts if self._daemons.get(host, set()) & _OTHER_DAEMONS]:
            remedy = "Take the hosts out of service, stop their daemon once they are empty, and apply again."
            return Harm(held=(f"would harm jobs on {fold(others)}, and only Slurm can be drained", remedy))
        if self.nodes is not None:
            # No job can come to a node where slurmd does not run.
            live = (
                h for h in hosts if h in self.nodes and (h in self._on or "slurmd" in self._daemons.get(h, {"slurmd"}))
            )
            drains = frozenset(live)
            return Harm(drains, frozenset(job for host in drains for job in self._on.get(host, ())))
        signs = {"slurmstepd", *["slurmd"] * self._may_start_jobs}
        if unsafe := [h for h in hosts if self._daemons.get(h, {"slurmd"}) & signs]:
            remedy = "Mend Slurm, or stop slurmctld and wait until no slurmstepd is left there. Then apply again."
            return Harm(held=(f"may harm jobs on {fold(unsafe)}, and Slurm does not answer", remedy))
        return Harm()

    def of_slurm_conf(self, old: Conf, new: Conf) -> Harm:
        if keys := slurm_changes.changed(old, new, "empty_queue"):
            lost, what = self._jobs, f"another {keys[0]} makes Slurm forget"
            remedy = "Let the queue run empty, and apply again."
        else:
            lost = [job for job in self._jobs if not set(job.partitions) <= new.partitions]
            gone = sorted({name for job in lost for name in job.partitions} - new.partitions)
            what = f"without the partition {', '.join(gone)} Slurm cancels"
            remedy = "Close it with `scontrol update PartitionName=NAME State=DRAIN`, wait for them, and apply again."
        harm = self.of_stopping(slurm_changes.redefined(old, new, self.nodes or ()))
        if lost:
            ids = [job.id for job in lost]
            return Harm(jobs=frozenset(ids), held=(f"must wait: {what} {slurm.job_list(ids)}", remedy)) | harm
        return harm

    def of_gres_conf(self, old: str, new: str) -> Harm:
        return self.of_stopping(slurm_changes.other_devices(old, new, self.nodes or self._daemons))
