"""The program that Slurm runs on each compute node to see whether it is still fit for jobs."""

from hpcdeploy import catalog
from hpcdeploy.agent.health import node
from hpcdeploy.agent.health.gpus import Declared
from hpcdeploy.components.component import NOTICE
from hpcdeploy.remote.bundle import bundle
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
    )


def health_check(cluster: Cluster, host: Host) -> bytes:
    scheduler, networks = cluster.spec.scheduler, cluster.spec.networks
    assert scheduler and scheduler.health_check
    mounted = (
        store for store in cluster.spec.storage.values() if cluster.storage_of(host, store.path)
    )
    duties = node.Duties(
        declared_gpus(cluster, host.group) if host.group.spec.gpus else None,
        tuple(sorted(store.path for store in mounted if store.server != host.name)),
        tuple((name, str(networks[name].subnet), networks[name].mtu) for name in host.addresses),
        tuple(sorted(name for name, override in cluster.spec.checks.items() if override.skip)),
        2 * scheduler.health_check,
    )
    header = f"#!/usr/bin/python3 -I\n# {NOTICE}\n"
    return f"{header}{bundle((node.__name__,))}\nsys.exit(main({duties!r}))\n".encode()
