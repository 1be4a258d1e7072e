"""An NFS server's exports.

The server itself may be the site's too, so it is never restarted or stopped.
"""

import posixpath
from collections.abc import Iterator

from hpcdeploy.components.component import (
    Site,
    component,
    folder_if_missing,
    ini,
    packages,
    shared_by_hosts,
    template,
)
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.models.storage import Storage
from hpcdeploy.state.resources import Command, File, Folder, Resource, excused

_NO_SERVER = excused("a container has no NFS server")
_REMEDY = (
    "Check that each client's name resolves on the server, and that the folder can be exported."
)


def nfs_address(cluster: Cluster, store: Storage, host: Host) -> str:
    """A host's address on the way between a server of the cluster and its clients, or else its
    name.
    """
    network = store.network or cluster.hosts[store.server or ""].group.ssh_network
    return str(host.addresses.get(network or "") or host.ssh_address or host.name)


@shared_by_hosts
def _clients(site: Site, server: str) -> dict[str, dict[str, None]]:
    """For each folder that the host serves."""
    cluster, clients = site.cluster, dict[str, dict[str, None]]()
    for _, store in sorted(cluster.spec.storage.items()):
        if store.kind == "nfs" and store.server == server:
            others = (
                nfs_address(cluster, store, host)
                for host in cluster.select(store.nodes)
                if host.name != server
            )
            clients.setdefault(store.export or store.path, {}).update(dict.fromkeys(others))
    return clients


def _exports(site: Site, host: Host) -> File:
    # With no client at all, a line would export to the whole world.
    clients = {path: own for path, own in _clients(site, host.name).items() if own}
    content = template("exports", clients=clients).encode()
    return File(name=f"/etc/exports.d/hpcdeploy-{site.cluster.name}.exports", content=content)


def _has_run(stamp: str, digest: str) -> str:
    return f'[ "$(cat {stamp} 2>/dev/null)" = {digest} ]'


@component("storage", "servers")
def nfs(site: Site, host: Host) -> Iterator[Resource]:
    if not (clients := _clients(site, host.name)):
        return
    threads = min(max(len({name for own in clients.values() for name in own}), 16), 256)
    exports, stamp = _exports(site, host), site.stamp("exports")
    settings = File(
        name="/etc/nfs.conf.d/hpcdeploy.conf", content=ini({"nfsd": {"threads": threads}})
    )
    yield from packages(host, "nfs-server")
    yield from map(folder_if_missing, clients)
    yield from (Folder(name=posixpath.dirname(file.name)) for file in (exports, settings))
    yield from (exports, settings)
    runs = "systemctl is-active -q nfs-server && systemctl is-enabled -q nfs-server"
    exported = [f"grep -q '^{path}\\s' /var/lib/nfs/etab" for path, own in clients.items() if own]
    current = " && ".join([_has_run(stamp, exports.sha256), *exported])
    yield Command(
        name="exports",
        guard=(
            f"{_NO_SERVER}{runs} || {{ echo 'the server does not run'; exit 1; }}\n"
            f"{current} || ! echo 'are due'"
        ),
        script=f"systemctl enable --now nfs-server\nexportfs -a\n"
        f'[ "$(cat /proc/fs/nfsd/threads)" -ge {threads} ] || rpc.nfsd {threads}\n'
        f"mkdir -p {posixpath.dirname(stamp)}; echo {exports.sha256} > {stamp}",
        remedy=_REMEDY,
    )


@component("storage", "cleanup")
def old_exports(site: Site, host: Host) -> Iterator[Resource]:
    """They go last, once jobs have ended and clients have let go of them."""
    if _clients(site, host.name):
        stamp, digest = site.stamp("old-exports"), _exports(site, host).sha256
        yield Command(
            name="no other exports",
            guard=(
                f"{_NO_SERVER}{_has_run(stamp, digest)} || ! echo 'drop those that no "
                "file declares'"
            ),
            script=f"exportfs -r\necho {digest} > {stamp}",
            undo=f"rm -f {stamp} {site.stamp('exports')}; systemd-detect-virt -qc || exportfs -r",
            remedy=_REMEDY,
        )
