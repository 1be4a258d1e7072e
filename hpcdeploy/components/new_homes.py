"""Homes for the directory's users on an NFS export, where a client's root may not write.

At a first login, the client leaves the user's name in a folder of the export. The server watches
that folder, looks the name up in the directory, and makes the home.
"""

from collections.abc import Iterator

from hpcdeploy.agent.changes.accounts import MAKE_HOME
from hpcdeploy.components.component import Site, component, ini, template
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.models.storage import Storage
from hpcdeploy.state.resources import Command, File, Folder, Resource, Service

_REQUESTS = ".hpcdeploy-new-homes"
_ASK = "/usr/local/sbin/hpcdeploy-ask-for-home"
_MAKE = "/usr/local/sbin/hpcdeploy-make-homes"
_UNIT = "hpcdeploy-homes"
# In `account`, which comes before the session's pam_mkhomedir.
_PAM_LINE = f"account optional pam_exec.so quiet {_ASK}"


def _export(cluster: Cluster, homes: str) -> tuple[str, Storage] | None:
    """The innermost storage that holds the homes, if a server of the cluster exports it."""
    holding = [
        (name, store)
        for name, store in cluster.spec.storage.items()
        if f"{homes}/".startswith(f"{store.path}/") and store.kind != "iscsi"
    ]
    if not holding:
        return None
    name, store = max(holding, key=lambda pair: len(pair[1].path))
    server = cluster.hosts.get(store.server or "")
    return (name, store) if store.kind == "nfs" and server and server.manages("users") else None


@component("users", "mounts", keys=("name",))
def new_homes(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    directory = cluster.spec.directory
    if not directory or not (export := _export(cluster, directory.homes)):
        return
    name, store = export
    if host.name == store.server:
        yield from _server(site, directory.homes, store)
    elif cluster.storage_of(host, directory.homes) == name and not cluster.is_retired(host):
        script = template(
            "ask-for-home.sh", homes=directory.homes, requests=f"{store.path}/{_REQUESTS}"
        )
        yield File(name=_ASK, content=script.encode(), mode=0o755)
        yield Command(
            name="a first login asks for a home",
            guard=f"grep -qxF '{_PAM_LINE}' /etc/pam.d/sshd || ! echo 'add it to PAM'",
            script=f"sed -i '$a {_PAM_LINE}' /etc/pam.d/sshd",
            undo=f"sed -i '\\,^{_PAM_LINE}$,d' /etc/pam.d/sshd",
        )


def _server(site: Site, homes: str, store: Storage) -> Iterator[Resource]:
    export = store.export or store.path
    requests = f"{export}/{_REQUESTS}"
    making = f'set -- "$home" "$uid:$gid"\n{MAKE_HOME}'
    script = template(
        "make-homes.sh",
        requests=requests,
        homes=homes,
        path=store.path,
        export=export,
        making=making,
    )
    service = {
        "Unit": {"Description": "Make new users' homes", "StartLimitIntervalSec": "0"},
        "Service": {"Type": "oneshot", "ExecStart": _MAKE},
    }
    watcher = {
        "Path": {"DirectoryNotEmpty": requests},
        "Install": {"WantedBy": "multi-user.target"},
    }
    files = (
        File(name=_MAKE, content=script.encode(), mode=0o755),
        File(name=f"/etc/systemd/system/{_UNIT}.service", content=ini(service)),
        File(name=f"/etc/systemd/system/{_UNIT}.path", content=ini(watcher)),
    )
    # Anyone may leave a name, and nobody can list them.
    yield Folder(name=requests, mode=0o1733)
    yield from files
    inputs = tuple(file.name for file in files)
    yield Service(name=f"{_UNIT}.path", stamp=site.stamp(_UNIT), inputs=inputs, cost="live")
