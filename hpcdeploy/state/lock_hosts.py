"""Where the lock and the histories are kept, and in whose name."""

import contextlib
import getpass
import os
import socket

from hpcdeploy.agent.healing.rules import Place
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.parts import state_folder

_CANDIDATES = 3


def lock_hosts(cluster: Cluster) -> list[str]:
    """The host with the lock and the history, then those that hold the lock while it is down.

    All may be written to.
    """
    managed = [host for host in cluster.hosts.values() if host.group.manage]
    return [
        host.name
        for host in sorted(managed, key=lambda host: not host.has("controller"))[:_CANDIDATES]
    ]


def lock_path(cluster: Cluster) -> str:
    if cluster.spec.become:
        return f"/run/hpcdeploy-{cluster.name}.lock"
    return f"{state_folder(cluster)}/lock"


def place_of_records(cluster: Cluster) -> Place:
    """For healing's code, on the first of the `lock_hosts`."""
    return Place(cluster.scheduler, state_folder(cluster), lock_path(cluster))


def admin() -> str:
    with contextlib.suppress(KeyError, OSError):
        return f"{os.environ.get('SUDO_USER') or getpass.getuser()}@{socket.gethostname()}"
    return f"uid {os.getuid()}@{socket.gethostname()}"
