"""SELinux stays on, and lets users log in to homes that are on NFS or outside /home."""

import posixpath
from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, Resource


@component("users", "mounts", keys=("users", "directory"))
def selinux(site: Site, host: Host) -> Iterator[Resource]:
    cluster, system = site.cluster, host.group.system
    # The other systems have AppArmor, which confines nothing that hpcdeploy sets up but Apptainer.
    if not system or system.installer != "dnf":
        return
    stores = {
        parent: cluster.spec.storage.get(cluster.storage_of(host, parent) or "")
        for parent in _parents(site)
    }
    remote = {
        path
        for path, store in stores.items()
        if store and store.kind != "iscsi" and store.server != host.name
    }
    if stores:
        yield _labels(
            site,
            bool(remote),
            tuple(path for path in stores if path not in (*remote, "/home", "/")),
        )


@shared_by_hosts
def _parents(site: Site) -> list[str]:
    spec = site.cluster.spec
    homes = [user.home_of(name) for name, user in spec.users.items()]
    return sorted(
        {*map(posixpath.dirname, homes), *([spec.directory.homes] if spec.directory else [])}
    )


@shared_by_hosts
def _labels(site: Site, remote: bool, local: tuple[str, ...]) -> Command:
    guard, script = (
        template("selinux.sh", remote=remote, local=local, write=write) for write in (False, True)
    )
    return Command(name="SELinux for homes", guard=guard, script=script)
