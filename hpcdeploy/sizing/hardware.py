"""The GPUs to size for: named on the command line, or those of a cluster's partition."""

from typing import NamedTuple

from hpcdeploy import catalog
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state import measured

# The rest is for the CUDA context, NCCL's buffers, temporary tensors and fragmentation.
USABLE = 0.9


class Hardware(NamedTuple):
    gpu: catalog.Gpu
    gpus: int
    per_host: int
    # Of a GPU's memory, in bytes a second, and where that figure comes from.
    bandwidth: float
    bandwidth_source: str
    # Of all a host's network adapters together.
    fabric: float | None = None
    host_memory: int | None = None
    price: float | None = None

    @property
    def usable_memory(self) -> float:
        return self.gpu.memory * USABLE

    def cost_per_million_tokens(self, tokens_per_second: float) -> float | None:
        return (
            None if self.price is None else self.price * self.gpus / 3600 / tokens_per_second * 1e6
        )

    def link(self, ranks: int, stride: int = 1) -> float | None:
        """The bandwidth for each of `ranks` GPUs that lie `stride` apart.

        None across hosts with no known fabric.
        """
        within = self.gpu.nvlink or self.gpu.pcie
        if ranks * stride <= self.per_host:
            return within
        # As many such groups as the stride share a host's adapters.
        return min(within, self.fabric / min(stride, self.per_host)) if self.fabric else None


def named(model: str, count: int, per_host: int) -> Hardware:
    if not (gpu := catalog.gpu(model)):
        fitting = catalog.gpu_names(model)
        message = (
            f"{model!r} could be several GPUs."
            if len(fitting) > 1
            else f"The catalogue has no GPU {model!r}."
        )
        remedy = (
            f"Choose from {', '.join(fitting)}."
            if fitting
            else suggest(catalog.gpu_key(model), catalog.gpu_names())
        )
        raise BadInput(Problem("unknown-gpu", message, remedy))
    return Hardware(gpu, count, per_host, gpu.bandwidth, "catalogue peak")


def partition_hosts(cluster: Cluster, name: str | None) -> tuple[str | None, list[Host]]:
    """The named partition, or the default one. Without a scheduler, every compute host."""
    partitions = cluster.partitions
    if not name and not partitions:
        return None, cluster.with_role("compute")
    name = name or cluster.default_partition or ""
    if name not in partitions:
        message = f"There is no partition {name!r}." if name else "No partition is the default."
        raise BadInput(
            Problem(
                "usage", message, suggest(name, partitions, "Leave it out."), path="--partition"
            )
        )
    return name, cluster.partition_hosts(name)


def of_hosts(cluster: Cluster, hosts: list[Host]) -> list[Hardware]:
    """One entry for each kind of host: the same GPUs, fabric and memory.

    GPUs split by MIG are left out.
    """
    kinds: dict[Hardware, list[str]] = {}
    for host in hosts:
        networks = [cluster.spec.networks[name] for name in host.addresses]
        fabric = (
            max(
                ((network.speed or 0) * len(network.adapters or [0]) for network in networks),
                default=0,
            )
            or None
        )
        for gpus in (entry for entry in host.group.spec.gpus if not entry.mig):
            kind = named(gpus.model, 0, gpus.count)._replace(
                fabric=fabric, host_memory=host.group.spec.memory
            )
            kinds.setdefault(kind, []).append(host.name)
    records, found = measured.read(cluster, "gpu.memory.bandwidth"), []
    for kind, names in kinds.items():
        kind = kind._replace(gpus=kind.per_host * len(names))
        # A host's one figure cannot be told apart by model.
        alike = (
            name
            for name in names
            if len(cluster.hosts[name].group.spec.gpus) == 1 and name in records
        )
        if known := [
            (records[name], name)
            for name in alike
            if records[name].unit == "GB/s" and records[name].value
        ]:
            slowest, name = min(known)
            kind = kind._replace(
                bandwidth=slowest.value * 1e9,
                bandwidth_source=f"measured on {name}, {slowest.date}",
            )
        found.append(kind)
    return found
