"""backup: saves what only the controller has."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent import archive
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.remote import transport
from hpcdeploy.schedulers.interface import Saved
from hpcdeploy.spec import secrets
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state import backup_file
from hpcdeploy.state.lock_hosts import lock_hosts
from hpcdeploy.state.parts import state_folder


@dataclass(frozen=True)
class BackupRequest:
    source: Source
    output: Path


@dataclass
class BackupResult(Outcome):
    archive: Path | None = None


def keeper(cluster: Cluster) -> tuple[str, Saved | None]:
    """The host that a backup is of, and what that has of the scheduler."""
    if not cluster.spec.become or not lock_hosts(cluster):
        message = "hpcdeploy keeps nothing on a controller of this cluster."
        raise BadInput(Problem("usage", message, "It needs root, and a host that it manages."))
    host = lock_hosts(cluster)[0]
    is_ours = cluster.hosts[host] is cluster.controller and cluster.controller.manages("scheduler")
    return host, setup_of(cluster).saved(cluster) if is_ours else None


def backup(request: BackupRequest, listener: Listener) -> BackupResult:
    result = BackupResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        host, saved = keeper(cluster)
        output = request.output
        if os.path.lexists(output):
            message = "It exists, and may be the only good backup."
            raise BadInput(Problem("output", message, "Name another file.", file=str(output)))
        if cluster.queue and not saved:
            message = f"The archive lacks the queue of {cluster.queue.title}."
            result.warn([Problem("backup", message, "Back that up with its own tools.")])
        files = [*secrets.files(cluster).values(), *(setup_of(cluster).files if saved else ())]
        folder, dump = (saved.folder, saved.dump) if saved else ("", "")
        listener.doing(f"Reading {host}")
        # Only its owner can read such a file.
        with tempfile.NamedTemporaryFile(dir=output.parent, prefix=f".{output.name}.") as partial:
            arguments = (backup_file.manifest(cluster), state_folder(cluster), folder, dump, *files)
            try:
                transport.current.stream(cluster, host, archive.send, *arguments, sink=partial.file)  # type: ignore[arg-type]
            except transport.Unreachable as error:
                message = f"{host} gave no backup: {str(error).rstrip('.')}."
                raise Failure(Problem("backup", message, "Mend that, and try again.")) from None
            partial.flush()
            os.fsync(partial.fileno())
            made = backup_file.read(Path(partial.name), cluster)
            os.link(partial.name, output)
        result.archive = output
        for key, path in secrets.files(cluster).items():
            if not made.has_file(path):
                message = f"{host} has no {path}, so the backup lacks it."
                remedy = "Put it there, and back up again."
                result.warn([cluster.document.problem(key, "backup", message, remedy)])
    return result
