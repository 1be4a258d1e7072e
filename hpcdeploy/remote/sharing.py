"""SSH connections that stay open for a minute, so that later rounds and commands need no login."""

import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from hpcdeploy.remote.route import Route
from hpcdeploy.spec.cluster import Cluster

_KEPT_SECONDS = 60
# Each connection is a process on this machine.
_MOST_HOSTS = 256
# A socket's path has at most 107 bytes, and ssh adds 17 while it makes one.
_LONGEST_FOLDER = 56


def _folder() -> Path | None:
    """None unless it is this user's alone, since a socket there is a login."""
    folder = Path(tempfile.gettempdir(), f"hpcdeploy-ssh-{os.getuid()}")
    if len(bytes(folder)) > _LONGEST_FOLDER:
        return None
    try:
        os.mkdir(folder, 0o700)
    except FileExistsError:
        pass
    except OSError:
        return None
    found = folder.lstat()
    is_private = (found.st_uid, found.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700)
    return folder if is_private else None


def _digest(*words: object) -> str:
    return hashlib.sha256(repr(words).encode()).hexdigest()[:12]


def _start(cluster: Cluster) -> str:
    return _digest(cluster.document.path.absolute(), shutil.which("ssh"))


def socket_of(cluster: Cluster, way: Route) -> Path | None:
    if len(cluster.hosts) > _MOST_HOSTS or not (folder := _folder()):
        return None
    return folder / f"{_start(cluster)}-{_digest(way)}"


def options(socket: Path) -> tuple[str, ...]:
    path = str(socket).replace("%", "%%")
    return "-oControlMaster=auto", f"-oControlPersist={_KEPT_SECONDS}", "-S", path


def forget(cluster: Cluster) -> None:
    """Later rounds log in again, and so get the limits, groups and links that hosts have now."""
    if folder := _folder():
        for socket in folder.glob(f"{_start(cluster)}-*"):
            socket.unlink(missing_ok=True)
