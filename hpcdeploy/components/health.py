"""What the checks on a node are to expect of it."""

from hpcdeploy import catalog
from hpcdeploy.agent.health import disks
from hpcdeploy.agent.health.gpus import Declared
from hpcdeploy.agent.health.local import Expected
from hpcdeploy.components.extras import site_checks
from hpcdeploy.spec.cluster import Cluster, Group, Host


def declared_gpus(cluster: Cluster, group: Group) -> Declared:
    spec = group.spec
    models = [model for entry in spec.gpus if (model := catalog.gpu(entry.model))]
    known = len(models) == len(spec.gpus)
    # A virtual machine with part of a board, and a workstation, have fewer links up.
    whole_board = known and len(models) == 1 and spec.gpu_count >= 8
    return Declared(
        spec.gpu_count,
        cluster.spec.nvidia.driver if cluster.spec.nvidia else None,
        min(model.lanes for model in models) if known else None,
        models[0].nvlinks if whole_board else None,
        known and len(models) == 1 and bool(models[0].nvlinks),
    )


def is_client(cluster: Cluster, host: Host) -> bool:
    """Whether shared storage has to come from another host."""
    return len(cluster.hosts) > 1 and not host.has("controller", "login", "storage")


def local_folders(host: Host) -> tuple[str, ...]:
    return (*disks.FOLDERS, *filter(None, [host.group.spec.scratch]))


def expected_of(cluster: Cluster, host: Host) -> Expected:
    networks = cluster.spec.networks
    mounted = (
        store for store in cluster.spec.storage.values() if cluster.storage_of(host, store.path)
    )
    return Expected(
        declared_gpus(cluster, host.group) if host.group.spec.gpus else None,
        tuple(sorted(store.path for store in mounted if store.server != host.name)),
        tuple((name, str(networks[name].subnet), networks[name].mtu) for name in host.addresses),
        local_folders(host),
        tuple(sorted(name for name, override in cluster.spec.checks.items() if override.skip)),
        is_client(cluster, host),
        tuple(
            (network.adapters or (), "ethernet" if network.kind == "roce" else "infiniband")
            for network in map(networks.__getitem__, host.addresses)
            if network.kind != "ethernet"
        ),
        tuple(site_checks(cluster, host).items()),
    )
