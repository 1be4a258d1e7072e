"""What Slurm is told of GPUs and switches."""

from collections import Counter
from collections.abc import Iterator

from hpcdeploy import catalog
from hpcdeploy.spec.cluster import Cluster, Group

_OTHERS, _TOP = "hpcdeploy-others", "hpcdeploy-top"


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


def devices(group: Group) -> Iterator[dict[str, str]]:
    """The keys of the group's lines in gres.conf."""
    if group.spec.has_mig:
        # An instance's device files are known only once it has been made.
        yield {"AutoDetect": "nvml"}
        return
    # Device files, because AutoDetect=nvml is fatal where Slurm was built without NVML.
    first = 0
    for entry, kind in zip(group.spec.gpus, _gpu_types(group), strict=True):
        numbers = f"[{first}-{first + entry.count - 1}]" if entry.count > 1 else str(first)
        yield {"Name": "gpu", **({"Type": kind} if kind else {}), "File": f"/dev/nvidia{numbers}"}
        first += entry.count


def topology(cluster: Cluster) -> list[tuple[str, str, tuple[str, ...]]]:
    """The lines of topology.conf: a switch, `Nodes` or `Switches`, and those."""
    switches, nodes = cluster.spec.switches, [host.name for host in cluster.with_role("compute")]

    def below(name: str) -> tuple[str, ...]:
        """Slurm refuses a switch with nothing below it."""
        cabled = (
            host.name for host in cluster.select(switches[name].nodes or ()) if host.has("compute")
        )
        return (*cabled, *filter(below, switches[name].switches))

    found = {name: own for name in sorted(switches) if (own := below(name))}
    lines = [
        (name, "Nodes" if switches[name].nodes else "Switches", own) for name, own in found.items()
    ]
    placed = {name for _, key, own in lines if key == "Nodes" for name in own}
    # A job cannot have nodes that share no switch, so everything hangs in one tree.
    if switches and (others := tuple(name for name in nodes if name not in placed)):
        lines.append((_OTHERS, "Nodes", others))
    lower = {name for _, key, own in lines if key == "Switches" for name in own}
    roots = tuple(name for name, _, _ in lines if name not in lower)
    return [*lines, (_TOP, "Switches", roots)] if len(roots) > 1 else lines
