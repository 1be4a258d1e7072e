"""Which hosts are close together: under one switch, or in one NVLink domain."""

import contextlib
from functools import lru_cache
from typing import Literal, NamedTuple

from hpcdeploy import catalog
from hpcdeploy.catalog.slurm import has_reached
from hpcdeploy.spec.cluster import Cluster, Group

OTHERS = "hpcdeploy-others"
IMEX_PLUGIN = "switch/nvidia_imex"
_TOP = "hpcdeploy-top"
GPUS_IN_A_RACK = 72


class Branch(NamedTuple):
    """A switch, and what is directly below it."""

    name: str
    kind: Literal["Nodes", "Switches"]
    below: tuple[str, ...]


def spans_hosts(model: str) -> bool:
    """Whether this GPU's NVLinks lead to the switches of a rack, as a GB200's do."""
    gpu = catalog.gpu(model)
    return bool(gpu and gpu.to_cpu and gpu.nvlinks)


def rack_size(group: Group) -> int:
    """In hosts. It is 0 for a group whose NVLinks stay inside each host."""
    is_in_racks = any(spans_hosts(entry.model) for entry in group.spec.gpus)
    return max(GPUS_IN_A_RACK // group.spec.gpu_count, 1) if is_in_racks else 0


@lru_cache(4)
def domains(cluster: Cluster) -> dict[str, tuple[str, ...]]:
    """The hosts of each NVLink domain. Unless the file says, each group fills racks in order."""
    found = {}
    if (declared := cluster.spec.nvlink_domains) is not None:
        for name in sorted(declared):
            # Rules ask this too, and one of them reports a name that is not known.
            with contextlib.suppress(ValueError):
                found[name] = tuple(host.name for host in cluster.select(declared[name]))
        return found
    for group in cluster.groups.values():
        if (size := rack_size(group)) and len(group.spec.hosts) > 1:
            hosts = [host.name for host in cluster.select([group.name])]
            for number, first in enumerate(range(0, len(hosts), size), 1):
                found[f"{group.name}-{number}"] = tuple(hosts[first : first + size])
    return found


@lru_cache(4)
def domain_of(cluster: Cluster) -> dict[str, str]:
    """By host."""
    return {host: name for name, hosts in domains(cluster).items() for host in hosts}


def imex_peers(cluster: Cluster, domain: str) -> tuple[str, ...]:
    """The lines of nodes_config.cfg, which must be the same on all hosts of a domain."""
    return tuple(str(cluster.hosts[name].ssh_address or name) for name in domains(cluster)[domain])


def slurm_has_reached(cluster: Cluster, release: str) -> bool:
    if cluster.scheduler != "slurm" or not cluster.spec.scheduler:
        return False
    if version := cluster.spec.scheduler.version:
        return has_reached(version, release)
    systems = [group.system for group in cluster.groups.values() if group.system]
    return bool(systems) and all(has_reached(system.slurm, release) for system in systems)


def slurm_gives_channels(cluster: Cluster) -> bool:
    """Whether each job gets an IMEX channel of its own, which keeps its GPU memory from others."""
    settings = cluster.spec.scheduler.settings if cluster.spec.scheduler else {}
    for key, value in settings.items():
        if key.lower() == "switchtype":
            return value == IMEX_PLUGIN
    is_managed = bool(cluster.controller and cluster.controller.manages("scheduler"))
    return bool(domains(cluster)) and is_managed and slurm_has_reached(cluster, "24.05")


def declared_tree(cluster: Cluster) -> list[Branch]:
    """The file's switches that have compute hosts below them. Slurm refuses any other."""
    switches = cluster.spec.switches

    def below(name: str) -> tuple[str, ...]:
        cabled = cluster.select(switches[name].nodes or ())
        hosts = (host.name for host in cabled if host.has("compute"))
        return (*hosts, *filter(below, switches[name].switches))

    return [
        Branch(name, "Nodes" if switches[name].nodes else "Switches", own)
        for name in sorted(switches)
        if (own := below(name))
    ]


def completed(cluster: Cluster, branches: list[Branch]) -> list[Branch]:
    """With a switch for the other compute hosts, and one on top where that is needed.

    A job cannot have nodes that share no switch. So separate fabrics keep their own roots, and all
    else hangs in one tree.
    """
    placed = {name for branch in branches if branch.kind == "Nodes" for name in branch.below}
    others = tuple(host.name for host in cluster.with_role("compute") if host.name not in placed)
    if branches and others:
        branches = [*branches, Branch(OTHERS, "Nodes", others)]
    lower = {name for branch in branches if branch.kind == "Switches" for name in branch.below}
    roots = [branch for branch in branches if branch.name not in lower]
    if sum(root.kind == "Switches" for root in roots) > 1:
        roots = [root for root in roots if root.kind == "Nodes"]
    top = Branch(_TOP, "Switches", tuple(root.name for root in roots))
    return [*branches, top] if len(roots) > 1 else branches


def hosts_below(branches: list[Branch]) -> dict[str, frozenset[str]]:
    by_name = {branch.name: branch for branch in branches}

    def hosts(branch: Branch) -> frozenset[str]:
        if branch.kind == "Nodes":
            return frozenset(branch.below)
        return frozenset().union(*(hosts(by_name[name]) for name in branch.below))

    return {branch.name: hosts(branch) for branch in branches}
