"""What a host mounts: its own volumes and scratch disk, and later what others serve."""

from collections.abc import Iterator

from hpcdeploy.agent.changes import folders
from hpcdeploy.agent.changes.mounts import FSTAB, MARK, Mount, mounting
from hpcdeploy.components.component import (
    Site,
    component,
    named_packages,
    packages,
    shared_by_hosts,
    template,
)
from hpcdeploy.components.nfs import nfs_address
from hpcdeploy.components.program import program
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.lab import in_containers
from hpcdeploy.spec.models.storage import Storage
from hpcdeploy.spec.scheduler_folders import units
from hpcdeploy.state.ownership import DISTURBS
from hpcdeploy.state.resources import Command, File, Resource, Service, excused

# A host boots without it, and its scheduler waits for it.
_AT_BOOT = ["nofail", *(f"x-systemd.before={unit}.service" for unit in units("controller", "node"))]
# After systemd's own 90 s, a disk that is only late would stay unmounted.
_DISK_AT_BOOT = ["x-systemd.device-timeout=10min", *_AT_BOOT]
# A program or a device that root has left on one host gives nobody root on the others.
_NO_PRIVILEGE = ["nosuid", "nodev"]
_NO_SAN = excused("a container cannot log in to a SAN")


@shared_by_hosts
def _stores(site: Site) -> list[tuple[str, Storage, frozenset[str]]]:
    """A parent before what is mounted below it."""
    stores = sorted(site.cluster.spec.storage.items(), key=lambda item: (item[1].path, item[0]))
    return [(name, store, site.cluster.names(store.nodes)) for name, store in stores]


def _client_packages(host: Host, store: Storage) -> list[Resource]:
    return [
        *(
            packages(host, store.kind)
            if store.packages is None
            else named_packages(host, store.packages)
        )
    ]


def _stand_in(path: str) -> Command:
    return Command(
        name=f"mount {path}",
        guard=excused("the lab has a folder in its place", "true"),
        script="true",
    )


@shared_by_hosts
def _mount(site: Site, mount: Mount, name: str | None) -> Command:
    if in_containers(site.cluster):
        return _stand_in(mount.path)
    return program(
        mounting,
        mount,
        name=f"mount {mount.path}",
        mounts=name,
        needs_adopt=True,
        needs_consent=True,
        disturbs_jobs=True,
        undo=DISTURBS + template("unmount.sh", path=mount.path, fstab=FSTAB, mark=MARK),
        remedy=f"Check {mount.source}, and that nothing else lies at or uses {mount.path}.",
    )


@component("storage", "servers", keys=("storage", "scratch"))
def disks(site: Site, host: Host) -> Iterator[Resource]:
    volumes = [
        (name, store)
        for name, store, hosts in _stores(site)
        if store.kind == "iscsi" and host.name in hosts
    ]
    for index, (name, store) in enumerate(volumes):
        yield from _volume(site, host, name, store, first=not index)
    if scratch := host.group.spec.scratch:
        if device := host.group.spec.scratch_device:
            yield from packages(host, "xfs")
            yield _mount(
                site,
                Mount(scratch, device, "xfs", ",".join(["noatime", *_DISK_AT_BOOT]), disk=True),
                None,
            )
        yield _scratch(site, scratch, bool(device) and not in_containers(site.cluster))


@shared_by_hosts
def _scratch(site: Site, path: str, on_its_disk: bool) -> Command:
    return program(
        folders.scratch,
        path,
        on_its_disk,
        name=f"scratch in {path}",
        remedy=f"Name a new folder in `scratch`, such as {path}/scratch, or move those files away.",
    )


def _volume(site: Site, host: Host, name: str, store: Storage, first: bool) -> Iterator[Resource]:
    portal = store.portal
    device = f"/dev/disk/by-path/ip-{portal.replace('[', '').replace(']', '')}-iscsi-{store.target}-lun-{store.lun}"
    values = {"portal": portal, "target": store.target, "device": device}
    yield from (*_client_packages(host, store), *packages(host, store.filesystem))
    if first and store.initiator:
        own = File(
            name="/etc/iscsi/initiatorname.iscsi",
            content=f"InitiatorName={store.initiator}\n".encode(),
        )
        yield from (
            own,
            Service(name="iscsid", stamp=site.stamp("iscsid"), inputs=(own.name,), unless=_NO_SAN),
        )
    yield Command(
        name=f"login to {store.target} at {portal}",
        guard=_NO_SAN + template("iscsi.sh", **values, step="guard"),
        script=template("iscsi.sh", **values, step="login"),
        undo=template("iscsi.sh", **values, step="undo"),
        remedy=(
            f"Check that {portal} offers LUN {store.lun} of the target to this host's "
            "initiator name."
        ),
    )
    late = f"hpcdeploy-volume-{name}"
    script, unit = f"/usr/local/sbin/{late}", f"/etc/systemd/system/{late}.service"
    yield File(
        name=script, content=template("iscsi.sh", **values, step="boot").encode(), mode=0o755
    )
    yield File(name=unit, content=template("volume.service", script=script).encode())
    yield Service(
        name=late, stamp=site.stamp(late), inputs=(script, unit), unless=_NO_SAN, cost="live"
    )
    options = ",".join(["_netdev", *_DISK_AT_BOOT, *store.options])
    yield _mount(site, Mount(store.path, device, store.filesystem, options, disk=True), name)


@component("storage", "mounts")
def mounts(site: Site, host: Host) -> Iterator[Resource]:
    own = [
        (n, s)
        for n, s, hosts in _stores(site)
        if s.kind not in ("external", "iscsi") and host.name in hosts
    ]
    for name, store in own:
        # Debian has no client for the other kinds.
        if site.cluster.connection == "lab" and store.kind != "nfs":
            yield _stand_in(store.path)
        elif store.kind != "nfs" or store.server != host.name:
            yield from _client_packages(host, store)
            yield _mount(site, _remote(site.cluster, store), name)
        elif store.export not in (None, store.path):
            options = ",".join(["bind", *_AT_BOOT, *_unprivileged(store)])
            yield _mount(site, Mount(store.path, store.export or "", "none", options), name)


def _unprivileged(store: Storage) -> list[str]:
    """Without those that the site turns off with `suid` or `dev`."""
    given = ",".join(store.options).split(",")
    return [flag for flag in _NO_PRIVILEGE if flag.removeprefix("no") not in given]


def _remote(cluster: Cluster, store: Storage) -> Mount:
    server, options = store.server or "", ["_netdev", *_AT_BOOT]
    if store.kind == "lustre":
        source, options = f"{server}:/{(store.export or '').lstrip('/')}", ["flock", *options]
    elif store.kind == "beegfs":
        source, options = (
            "beegfs_nodev",
            ["cfgFile=/etc/beegfs/beegfs-client.conf", f"sysMgmtdHost={server}", *options],
        )
    else:
        server = (
            nfs_address(cluster, store, cluster.hosts[server])
            if server in cluster.hosts
            else server
        )
        source = f"{f'[{server}]' if ':' in server else server}:{store.export or store.path}"
        # `bg` keeps trying at boot, as after a power cut, when the server may be the last to start.
        options = ["hard", "bg", *options]
    return Mount(
        store.path, source, store.kind, ",".join([*options, *_unprivileged(store), *store.options])
    )
