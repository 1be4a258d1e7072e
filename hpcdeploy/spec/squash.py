"""Who may act as root on the NFS exports of the cluster's own servers.

Root is squashed there, so one host writes what `apply` puts on an export. That is the server if it
can, else a controller, whose root rules the nodes anyway, and only then another client.
"""

from hpcdeploy import catalog
from hpcdeploy.spec.cluster import Cluster, Host, groups_of
from hpcdeploy.spec.models.base import Arch, Section
from hpcdeploy.spec.scheduler_folders import setup_of

_SOFTWARE: tuple[Section, ...] = ("environments", "images")
# The sections that write to shared storage as root.
_SECTIONS: tuple[Section, ...] = ("users", "base", *_SOFTWARE)


class Export:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster = cluster
        self._name = name
        self._store = cluster.spec.storage[name]
        self._server = cluster.hosts[self._store.server or ""]
        self._chosen = cluster.names(self._store.no_root_squash)
        self._clients = cluster.select(self._store.nodes)
        self._writers = {
            (section, arch): self._choose(section, arch)
            for section in _SECTIONS
            for arch in {group.arch for group in groups_of(self._clients)}
        }

    def writer(self, host: Host, section: Section) -> Host:
        """The host that writes here what `host` needs of that section."""
        writer = self._writers.get((section, host.group.arch)) or host
        # A client that is about to get root cannot yet read what root alone may.
        return host if host.name in self._chosen and writer is not self._server else writer

    def unsquashed(self) -> set[str]:
        """The clients whose root stays root."""
        names = set(self._chosen)
        for (section, _), writer in self._writers.items():
            # A controller stays with nothing to write: it may have something to remove.
            if writer and (writer.has("controller") or self._has_work(writer, section)):
                names.add(writer.name)
        if self._holds_the_schedulers_state():
            names.update(host.name for host in self._cluster.with_role("controller"))
        return names - {self._server.name}

    def _choose(self, section: Section, arch: Arch) -> Host | None:
        has_the_folder = self._store.export in (None, self._store.path)
        hosts = [self._server, *self._clients] if has_the_folder else self._clients
        able = [host for host in hosts if host.manages(section)]
        if section in _SOFTWARE:
            # The writer runs what it installs.
            glibc = self._glibc(arch)
            able = [host for host in able if host.group.arch == arch and _glibc(host) >= glibc]
        return min(able, key=self._exposure, default=None)

    def _exposure(self, host: Host) -> tuple[bool, ...]:
        return (
            host is not self._server,
            host.name not in self._chosen,
            not host.has("controller"),
            host.has("login", "compute"),
        )

    def _glibc(self, arch: Arch) -> tuple[int, ...]:
        """The newest that an environment may need. Each is locked for the oldest of its hosts."""
        needs = []
        for name in self._cluster.spec.environments:
            hosts = self._cluster.environment_hosts(name)
            needs.append(min((_glibc(h) for h in hosts if h.group.arch == arch), default=()))
        return max(needs, default=())

    def _has_work(self, writer: Host, section: Section) -> bool:
        spec = self._cluster.spec
        paths = {
            "users": [
                *(user.home_of(name) for name, user in spec.users.items()),
                *(group.folder for group in spec.groups.values() if group.folder),
            ],
            "base": [
                path for extra in spec.extras.values() for path in (*extra.files, *extra.folders)
            ],
            "environments": [self._cluster.prefix] if spec.environments else [],
            "images": [self._cluster.prefix] if spec.images else [],
        }[section]
        return any(self._cluster.storage_of(writer, path) == self._name for path in paths)

    def _holds_the_schedulers_state(self) -> bool:
        cluster = self._cluster
        if not cluster.controller or not (folder := setup_of(cluster).shared_folder(cluster)):
            return False
        return cluster.storage_of(cluster.controller, folder) == self._name


def _glibc(host: Host) -> tuple[int, ...]:
    return catalog.version(host.group.system.glibc) if host.group.system else ()


def exports(cluster: Cluster) -> dict[str, Export]:
    """By the name of their storage. Those of a server that others manage are left out."""
    return {
        name: Export(cluster, name)
        for name, store in cluster.spec.storage.items()
        if store.kind == "nfs"
        and store.server in cluster.hosts
        and cluster.hosts[store.server].manages("storage")
    }
