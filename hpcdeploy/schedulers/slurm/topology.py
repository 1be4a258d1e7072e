"""How Slurm is to keep a job's nodes together: by blocks where there are racks, else by a tree."""

from typing import NamedTuple

from hpcdeploy.spec import topology
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import selects
from hpcdeploy.spec.topology import Branch


class Blocks(NamedTuple):
    hosts: dict[str, tuple[str, ...]]
    # A job of up to this many nodes waits for one block that can hold it.
    size: int


def racks(cluster: Cluster) -> dict[str, tuple[str, ...]]:
    """The nodes of each NVLink domain. None if the site brings a topology of its own."""
    assert cluster.spec.scheduler
    keys = {key.lower() for key in cluster.spec.scheduler.settings}
    files = cluster.spec.scheduler.files
    if "topologyplugin" in keys or "topology.conf" in files or "topology.yaml" in files:
        return {}
    return {
        name: nodes
        for name, hosts in topology.domains(cluster).items()
        if (nodes := tuple(host for host in hosts if cluster.hosts[host].has("compute")))
    }


def blocks(cluster: Cluster) -> Blocks | str | None:
    """Or why the racks cannot be blocks. None where there are no racks."""
    if not (hosts := racks(cluster)):
        return None
    if not topology.slurm_has_reached(cluster, "24.05"):
        return "that needs Slurm 24.05 or later"
    largest = max(map(len, hosts.values()))
    in_racks = topology.domain_of(cluster)
    partitions = (name for name, p in cluster.partitions.items() if selects(cluster, p.nodes))
    kinds = ({h.name in in_racks for h in cluster.partition_hosts(p)} for p in partitions)
    if any(len(own) > 1 for own in kinds):
        # Where a partition has any node of a block, Slurm passes over the nodes that are in none.
        nodes = (host.name for host in cluster.with_role("compute"))
        hosts[topology.OTHERS] = tuple(name for name in nodes if name not in in_racks)
    if topology.slurm_has_reached(cluster, "25.05"):
        return Blocks(hosts, largest)
    # Before then, slurmctld stops at a block with fewer nodes than the size.
    name = min(hosts, key=lambda name: len(hosts[name]))
    if 2 * len(hosts[name]) > largest:
        return Blocks(hosts, len(hosts[name]))
    if name == topology.OTHERS:
        return "a partition mixes them with a few other nodes, which needs Slurm 25.05"
    return f"{name} is much smaller than the others, which needs Slurm 25.05"


def tree(cluster: Cluster) -> list[Branch]:
    """Racks that cannot be blocks are its leaves, unless the file has switches."""
    leaves = [Branch(name, "Nodes", hosts) for name, hosts in racks(cluster).items()]
    return topology.completed(cluster, topology.declared_tree(cluster) or leaves)


def settings(cluster: Cluster) -> dict[str, str]:
    keys = {"SwitchType": topology.IMEX_PLUGIN} if topology.slurm_gives_channels(cluster) else {}
    if isinstance(blocks(cluster), Blocks):
        keys["TopologyPlugin"] = "topology/block"
    elif cluster.spec.switches or racks(cluster):
        keys["TopologyPlugin"] = "topology/tree"
    return keys
