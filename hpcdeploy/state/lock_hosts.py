"""Where the lock and the histories are kept, and in whose name."""

import contextlib
import getpass
import os
import socket

from hpcdeploy.spec.cluster import Cluster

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


def admin() -> str:
    with contextlib.suppress(KeyError, OSError):
        return f"{os.environ.get('SUDO_USER') or getpass.getuser()}@{socket.gethostname()}"
    return f"uid {os.getuid()}@{socket.gethostname()}"
