"""Where Slurm's controllers keep their state, when there are several."""

from hpcdeploy.spec.cluster import Cluster


def shared_by_controllers(cluster: Cluster, path: str) -> bool:
    stores = {cluster.storage_of(host, path) for host in cluster.with_role("controller")}
    return len(stores) == 1 and None not in stores


def shared_state(cluster: Cluster) -> str | None:
    """On the prefix's storage, or on the only one that they share.

    Any other choice could change with a new storage.
    """
    mounts = [
        store.path
        for store in cluster.spec.storage.values()
        if shared_by_controllers(cluster, store.path)
    ]
    mounts = [path for path in mounts if f"{cluster.prefix}/".startswith(f"{path}/")] or mounts
    return f"{mounts[0]}/.slurm-{cluster.name.lower()}" if len(mounts) == 1 else None
