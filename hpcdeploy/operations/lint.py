"""lint: checks a cluster file."""

from dataclasses import dataclass

from hpcdeploy.base.outcome import Outcome
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.cluster import Cluster


@dataclass(frozen=True)
class Summary:
    hosts: int
    compute_nodes: int
    gpus: int
    # How many hosts each has.
    partitions: dict[str, int]

    def __str__(self) -> str:
        listed = ", ".join(f"{name} ({size})" for name, size in self.partitions.items())
        return (
            f"Hosts: {self.hosts}, compute nodes: {self.compute_nodes}, GPUs: {self.gpus}, "
            f"partitions: {listed or 'none'}."
        )


@dataclass
class LintResult(Outcome):
    summary: Summary | None = None


def lint(source: Source, listener: Listener) -> LintResult:
    result = LintResult()
    with result.catching():
        result.summary = summarise(source.load(result, listener))
    return result


def summarise(cluster: Cluster) -> Summary:
    return Summary(
        hosts=len(cluster.hosts),
        compute_nodes=len(cluster.with_role("compute")),
        gpus=sum(host.group.spec.gpu_count for host in cluster.hosts.values()),
        partitions={name: len(cluster.partition_hosts(name)) for name in cluster.partitions},
    )
