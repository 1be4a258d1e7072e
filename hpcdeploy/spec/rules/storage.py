"""Rules for file systems and scratch space."""

import posixpath

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.suggest import suggest
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.models.storage import Storage
from hpcdeploy.spec.rules.rule import MANAGE, SELECTORS, Finding, Findings, rule, selects

# The keys that each kind needs, and those that it may have besides.
_KEYS = {
    "nfs": (("server",), ("export", "network", "no_root_squash", "options", "packages")),
    "iscsi": (("server", "target"), ("lun", "initiator", "filesystem", "options", "packages")),
    "lustre": (("server", "export"), ("options", "packages")),
    "beegfs": (("server",), ("options", "packages")),
    "external": ((), ()),
}
_SYSTEM_FOLDERS = (
    "/bin /boot /dev /etc /lib /lib64 /proc /run /sbin /sys /usr /usr/local /var "
    "/var/lib /var/spool"
)


def _is_below(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _is_the_systems(path: str) -> bool:
    path = "/" + posixpath.normpath(path).lstrip("/")
    whole = ("/etc", "/root", "/boot", "/dev", "/proc", "/sys", "/var/lib/hpcdeploy")
    # /usr/local is often shared on purpose.
    tops = {"/", "/usr/bin", "/usr/sbin", "/usr/lib", *_SYSTEM_FOLDERS.split()} - {"/usr/local"}
    return path in tops or any(_is_below(path, folder) for folder in whole)


@rule("storage")
def each_kind_has_its_keys(cluster: Cluster) -> Findings:
    for name, store in cluster.spec.storage.items():
        needed, optional = _KEYS[store.kind]
        for key in (key for key in needed if not getattr(store, key)):
            yield Finding(
                ("storage", name),
                "missing",
                f"Storage of kind {store.kind} needs `{key}`.",
                "Add it.",
            )
        for key in sorted(store.model_fields_set - {"kind", "path", "nodes", *needed, *optional}):
            message = f"Storage of kind {store.kind} has no `{key}`."
            message = (
                "External storage is mounted by someone else."
                if store.kind == "external"
                else message
            )
            yield Finding(
                ("storage", name, key), "conflict", message, f"Remove `{key}`, or change `kind`."
            )


@rule("storage", "nodes.*.addresses", "networks", *SELECTORS)
def servers_can_be_reached(cluster: Cluster) -> Findings:
    for name, store in cluster.spec.storage.items():
        if store.server and selects(cluster, store.nodes):
            yield from {"nfs": _nfs, "iscsi": _iscsi}.get(store.kind, lambda *_: ())(
                cluster, ("storage", name), store
            )


def _nfs(cluster: Cluster, path: KeyPath, store: Storage) -> Findings:
    inside = store.server in cluster.hosts
    if not inside and not store.export:
        remedy = (
            "Add it under `nodes`, or name the folder in `export` for a server that others run."
        )
        yield Finding(
            (*path, "server"), "unknown-reference", f"No host is named {store.server}.", remedy
        )
    if store.export and not store.export.startswith("/"):
        yield Finding(
            (*path, "export"),
            "invalid",
            "An export is a full path.",
            f"Write it as /{store.export}.",
        )
    if inside and _is_the_systems(store.export or store.path):
        yield Finding(
            (*path, "export" if store.export else "path"),
            "conflict",
            f"{store.export or store.path} holds the server's own system, "
            "which every client could then read.",
            "Export a folder that holds only data, such as /srv/data.",
        )
    if store.no_root_squash and not inside:
        yield Finding(
            (*path, "no_root_squash"),
            "conflict",
            "The server is not one of the cluster's.",
            "Remove `no_root_squash`, and set it on the server.",
        )
    if store.network and not inside:
        remedy = "Remove `network`, and give the server's address on it."
        yield Finding(
            (*path, "network"), "conflict", "The server is not one of the cluster's.", remedy
        )
    elif store.network and store.network not in cluster.spec.networks:
        remedy = suggest(store.network, cluster.spec.networks)
        yield Finding(
            (*path, "network"),
            "unknown-reference",
            f"No network is named {store.network!r}.",
            remedy,
        )
    elif store.network:
        hosts = cluster.select([store.server or "", *store.nodes])
        if off := [host.name for host in hosts if store.network not in host.addresses]:
            message = f"{fold(off)} has no address on {store.network}."
            yield Finding(
                (*path, "network"),
                "conflict",
                message,
                "Narrow `nodes`, or choose another network.",
            )


def _portal(store: Storage) -> str | None:
    try:
        return store.portal
    except ValueError:
        return None


def _iscsi(cluster: Cluster, path: KeyPath, store: Storage) -> Findings:
    if not _portal(store):
        message = "A volume's device is named after its portal's address."
        yield Finding(
            (*path, "server"),
            "address",
            message,
            "Give the address, as 192.0.2.9 or 192.0.2.9:3260.",
        )
    if len(hosts := cluster.names(store.nodes)) > 1:
        message = f"{fold(hosts)} would all mount one {store.filesystem} volume, which destroys it."
        yield Finding(
            (*path, "nodes"),
            "conflict",
            message,
            "Name one host, and export the folder from it by NFS.",
        )
    others = (
        other
        for other in cluster.spec.storage.values()
        if other.kind == "iscsi" and other is not store
    )
    for other in others:
        if (_portal(other), other.target, other.lun) == (_portal(store), store.target, store.lun):
            yield Finding(
                (*path, "lun"), "conflict", "This volume is declared twice.", "Declare it once."
            )
        elif (
            selects(cluster, other.nodes)
            and cluster.names(other.nodes) & hosts
            and other.initiator != store.initiator
        ):
            message = "A host has one initiator name."
            yield Finding(
                (*path, "initiator"), "conflict", message, "Give the same for all its volumes."
            )


@rule("storage", *SELECTORS)
def each_path_has_one_mount(cluster: Cluster) -> Findings:
    stores = [
        (name, store)
        for name, store in cluster.spec.storage.items()
        if selects(cluster, store.nodes)
    ]
    for index, (name, store) in enumerate(stores):
        for other_name, other in stores[:index]:
            # An NFS server has the folder itself, and may have it from a volume.
            servers = {
                s.server for s in (store, other) if s.kind == "nfs" and s.export in (None, s.path)
            }
            both = (
                cluster.names(store.nodes) & cluster.names(other.nodes)
                if other.path == store.path
                else set()
            )
            if both - (servers if "iscsi" in (store.kind, other.kind) else set()):
                message = f"storage.{other_name} is mounted at {store.path} too."
                yield Finding(
                    ("storage", name, "path"), "conflict", message, "Give each its own path."
                )


@rule("storage", "ssh", "nodes.*.ssh", "connection", "users", *SELECTORS, *MANAGE)
def no_mount_hides_the_way_in(cluster: Cluster) -> Findings:
    spec = cluster.spec
    mounts: list[tuple[KeyPath, str, list[str]]] = [
        (("nodes", name, "scratch"), group.scratch, list(group.hosts))
        for name, group in spec.nodes.items()
        if group.scratch and group.scratch_device
    ]
    for name, store in spec.storage.items():
        if store.kind != "external" and selects(cluster, store.nodes):
            own = (
                {store.server}
                if store.kind == "nfs" and store.export in (None, store.path)
                else set()
            )
            mounts.append(
                (("storage", name, "path"), store.path, sorted(cluster.names(store.nodes) - own))
            )
    for key, path, names in mounts:
        groups = {
            host.group for host in map(cluster.hosts.__getitem__, names) if host.manages("storage")
        }
        if groups and path in _SYSTEM_FOLDERS.split():
            yield Finding(
                key,
                "conflict",
                f"A mount at {path} would hide the system's own files.",
                "Choose another.",
            )
        logins = {"root" if cluster.connection == "lab" else group.ssh.user for group in groups}
        for login in sorted(filter(None, logins)):
            declared = spec.users[login].home if login in spec.users else None
            home = declared or ("/root" if login == "root" else f"/home/{login}")
            if _is_below(f"{home}/.ssh", path):
                message = f"A mount at {path} would hide {home}/.ssh, whose keys let {login} in."
                remedy = (
                    "Mount it elsewhere, as /users, "
                    f"or log in as a user whose home is not in {path}."
                )
                yield Finding(key, "lockout", message, remedy)


def _what_lies_in(cluster: Cluster, folder: str) -> str | None:
    homes = [user.home_of(name) for name, user in cluster.spec.users.items()]
    if folder in ("/home", *homes, *map(posixpath.dirname, homes)):
        return "users' files"
    if folder == cluster.prefix:
        return "the cluster's software"
    system = _is_the_systems(folder) and not _is_below(folder, "/dev/shm")
    if system or folder in ("/opt", "/usr/local", "/var/log"):
        return "the system's own files"
    return None


@rule("nodes.*.scratch", "storage", "scheduler.settings", *SELECTORS, *MANAGE)
def scratch_is_local(cluster: Cluster) -> Findings:
    for name, group in cluster.groups.items():
        path, scratch = ("nodes", name, "scratch"), group.spec.scratch
        if group.spec.scratch_device and not scratch:
            yield Finding(
                (*path[:2], "scratch_device"), "missing", "The disk has no place.", "Add `scratch`."
            )
        if not scratch:
            continue
        for store_name, store in cluster.spec.storage.items():
            shared = (
                store.kind != "iscsi"
                and _is_below(scratch, store.path)
                and selects(cluster, store.nodes)
            )
            if shared and not cluster.names(store.nodes).isdisjoint(group.spec.hosts):
                message = (
                    f"It lies on storage.{store_name}, "
                    "where the first node to finish would empty it for all."
                )
                yield Finding(path, "conflict", message, "Choose a folder on the hosts' own disks.")
        if group.managed_scratch and (held := _what_lies_in(cluster, scratch)):
            yield Finding(
                path,
                "conflict",
                f"{scratch} holds {held}, and would be opened to all users.",
                "Choose a folder of its own, such as /local.",
            )
