"""An NFS server's exports.

The server itself may be the site's too, so it is never restarted or stopped.
"""

import json
import posixpath
import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from hpcdeploy.components.component import (
    Site,
    component,
    folder_if_missing,
    ini,
    packages,
    shared_by_hosts,
    template,
)
from hpcdeploy.spec import squash
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.models.storage import Storage
from hpcdeploy.spec.squash import Export
from hpcdeploy.state.ownership import records_pattern
from hpcdeploy.state.parts import Part, Resources, state_folder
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
def _squashed(site: Site) -> dict[str, Export]:
    return squash.exports(site.cluster)


@shared_by_hosts
def _clients(site: Site, server: str) -> dict[str, dict[str, bool]]:
    """For each folder that the host serves: its clients, and whether their root stays root."""
    cluster = site.cluster
    clients: dict[str, dict[str, bool]] = {}
    for name, store in sorted(cluster.spec.storage.items()):
        if store.kind == "nfs" and store.server == server:
            unsquashed = _squashed(site)[name].unsquashed()
            own = clients.setdefault(store.export or store.path, {})
            for host in cluster.select(store.nodes):
                if host.name != server:
                    address = nfs_address(cluster, store, host)
                    own[address] = own.get(address, False) or host.name in unsquashed
    return clients


def _exports(site: Site, host: Host) -> File:
    lines = []
    for path, clients in _clients(site, host.name).items():
        for option, stays_root in (("root_squash", False), ("no_root_squash", True)):
            # With no client at all, a line would export to the whole world.
            if addresses := [name for name, root in clients.items() if root == stays_root]:
                lines.append((path, option, addresses))
    content = template("exports", lines=lines).encode()
    return File(name=f"/etc/exports.d/hpcdeploy-{site.cluster.name}.exports", content=content)


def _mount_points(cluster: Cluster, server: str) -> Iterator[str]:
    """Those that lie in an export, where a client's root could not make them."""
    stores = cluster.spec.storage.values()
    for store in stores:
        if store.kind == "nfs" and store.server == server:
            for inner in stores:
                if inner.kind != "external" and inner.path.startswith(f"{store.path}/"):
                    yield (store.export or store.path) + inner.path.removeprefix(store.path)


def left_to_writers(site: Site, parts: list[Part]) -> list[Part]:
    """Moves what lies on an export to the host whose root may write there.

    `parts` are those of one component.
    """
    if not (exports := _squashed(site)):
        return parts
    kept = {part.host: part.resources for part in parts}
    taken: dict[str, dict[str, Resource]] = defaultdict(dict)
    # Hosts that want the same, and leave it to the same writers, keep the same.
    known: dict[Hashable, Resources] = {}
    for part in parts:
        host = site.cluster.hosts[part.host]
        writers = {name: export.writer(host, part.section).name for name, export in exports.items()}
        others = {name: w for name, w in writers.items() if w != part.host and w in kept}
        if (key := (part.resources, *others.items())) not in known:
            known[key] = Resources(r for r in part.resources if r.storage not in others)
            for resource in part.resources:
                if resource.storage in others:
                    taken[others[resource.storage]].setdefault(resource.id, resource)
        kept[part.host] = known[key]
    for writer, resources in taken.items():
        own = {resource.id: resource for resource in kept[writer]}
        kept[writer] = Resources((*(own | resources).values(), *_record(site, resources.values())))
    return [replace(part, resources=kept[part.host]) for part in parts]


def _record(site: Site, resources: Iterable[Resource]) -> Iterator[Command]:
    """Makes a new writer list files that another host wrote, so that it can remove them later.

    Any change writes its part's record first, so the script has nothing left to do.
    """
    if files := [resource for resource in resources if isinstance(resource, File)]:
        records = records_pattern(state_folder(site.cluster))
        listed = shlex.quote(json.dumps(files[-1].id, ensure_ascii=False))
        yield Command(
            name=f"look after {posixpath.dirname(files[-1].name)}",
            guard=f"grep -qsF {listed} {records} || ! echo 'for the hosts whose root is squashed'",
            script="true",
        )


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
    yield from map(folder_if_missing, [*clients, *_mount_points(site.cluster, host.name)])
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
