"""What Slurm is told of GPUs."""

from collections import Counter
from collections.abc import Iterator

from hpcdeploy import catalog
from hpcdeploy.spec.cluster import Cluster, Group
from hpcdeploy.spec.models.hosts import Cpus

_LAYOUT_KEYS = ("boards", "sockets", "socketsperboard", "corespersocket")


def compute_groups(cluster: Cluster) -> list[Group]:
    return [group for group in cluster.groups.values() if "compute" in group.spec.roles]


def _gpu_types(group: Group) -> list[str | None]:
    """Slurm wants all of a node's GPUs typed, or none."""
    entries = group.spec.gpus
    mixed = len({catalog.gpu_key(entry.model) for entry in entries}) > 1
    typed = mixed or any(entry.type or entry.mig for entry in entries)
    return [entry.type or catalog.gpu_key(entry.model) if typed else None for entry in entries]


def gres(group: Group) -> str:
    counts = Counter[str | None]()
    for entry, kind in zip(group.spec.gpus, _gpu_types(group), strict=True):
        counts.update((entry.mig or (kind,)) * entry.count)
    return ",".join(f"gpu{f':{kind}' if kind else ''}:{count}" for kind, count in counts.items())


def uses_nvml(cluster: Cluster, group: Group) -> bool:
    """A MIG instance's device files are known only once it has been made."""
    is_asked = bool(cluster.spec.scheduler and cluster.spec.scheduler.nvml)
    return group.spec.has_mig or (is_asked and bool(group.spec.gpus))


def devices(cluster: Cluster, group: Group) -> Iterator[dict[str, str]]:
    """The keys of the group's lines in gres.conf."""
    if uses_nvml(cluster, group):
        yield {"AutoDetect": "nvml"}
        return
    # Device files, because AutoDetect=nvml is fatal where Slurm was built without NVML.
    first = 0
    for entry, kind in zip(group.spec.gpus, _gpu_types(group), strict=True):
        for count, cores in _by_socket(group, entry.count):
            numbers = f"[{first}-{first + count - 1}]" if count > 1 else str(first)
            keys = {"Name": "gpu", "Type": kind, "File": f"/dev/nvidia{numbers}", "Cores": cores}
            # Without the flag, Slurm also sets the variables of AMD's and Intel's GPUs.
            yield {key: value for key, value in keys.items() if value} | {"Flags": "nvidia_gpu_env"}
            first += count


def _by_socket(group: Group, count: int) -> list[tuple[int, str | None]]:
    """How many GPUs lie at each socket, and its cores. Servers number their GPUs along the sockets."""
    cpus = group.spec.cpus
    has_own_layout = any(key.lower() in _LAYOUT_KEYS for key in group.spec.settings)
    if not isinstance(cpus, Cpus) or cpus.sockets == 1 or has_own_layout:
        return [(count, None)]
    if len(group.spec.gpus) > 1 or count % cpus.sockets:
        return [(count, None)]
    starts = range(0, cpus.sockets * cpus.cores, cpus.cores)
    return [(count // cpus.sockets, f"{start}-{start + cpus.cores - 1}") for start in starts]
