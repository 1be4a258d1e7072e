"""backup and restore: what only the controller has."""

import json
import os
import tarfile
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.agent import archive
from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem, newer_format
from hpcdeploy.deploy import history, identity
from hpcdeploy.deploy.lock import locked
from hpcdeploy.operations.changing import ApplyResult, ChangeOptions, ChangeRun
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.plan import wanted
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.remote import transport
from hpcdeploy.remote.ask import run_on_each
from hpcdeploy.schedulers.interface import Saved
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state.lock_hosts import lock_hosts
from hpcdeploy.state.parts import state_folder

FORMAT = 1


@dataclass(frozen=True)
class BackupRequest:
    source: Source
    output: Path


@dataclass
class BackupResult(Outcome):
    archive: Path | None = None


@dataclass(frozen=True)
class RestoreRequest:
    source: Source
    archive: Path
    options: ChangeOptions = field(default_factory=ChangeOptions)


@dataclass
class RestoreResult(ApplyResult):
    # When the backup was made.
    restored: str | None = None


def _controller(cluster: Cluster) -> tuple[str, Saved]:
    if not cluster.spec.become or not lock_hosts(cluster):
        message = "hpcdeploy keeps nothing on a controller of this cluster."
        raise BadInput(Problem("usage", message, "It needs root, and a host that it manages."))
    host = lock_hosts(cluster)[0]
    is_ours = cluster.hosts[host] is cluster.controller and cluster.controller.manages("scheduler")
    return host, (is_ours and setup_of(cluster).saved(cluster)) or Saved("", "", "true")


def backup(request: BackupRequest, listener: Listener) -> BackupResult:
    result = BackupResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        host, saved = _controller(cluster)
        output = request.output
        if os.path.lexists(output):
            message = "It exists, and may be the only good backup."
            raise BadInput(Problem("output", message, "Name another file.", file=str(output)))
        if cluster.queue and not saved.folder:
            message = f"The archive lacks the queue of {cluster.queue.title}."
            result.warn([Problem("backup", message, "Back that up with its own tools.")])
        manifest = json.dumps({"format": FORMAT, "cluster": cluster.name, "time": timestamp()})
        listener.doing(f"Reading {host}")
        # Only its owner can read such a file.
        with tempfile.NamedTemporaryFile(dir=output.parent, prefix=f".{output.name}.") as partial:
            arguments = (manifest, state_folder(cluster), saved.folder, saved.dump)
            try:
                transport.current.stream(cluster, host, archive.send, *arguments, sink=partial.file)  # type: ignore[arg-type]
            except transport.Unreachable as error:
                message = f"{host} gave no backup: {str(error).rstrip('.')}."
                raise Failure(Problem("backup", message, "Mend that, and try again.")) from None
            partial.flush()
            os.fsync(partial.fileno())
            _contents(Path(partial.name), cluster)
            os.link(partial.name, output)
        result.archive = output
    return result


def _contents(path: Path, cluster: Cluster) -> tuple[str, str]:
    """Reads the whole archive, and gives its time and its cluster's id."""
    texts = {}
    try:
        with tarfile.open(path, "r:gz") as opened:
            for member in opened:
                if not archive.is_safe(member):
                    raise ValueError(f"it has the entry {member.name!r}")
                if member.name in (archive.MANIFEST, "own/id") and (
                    file := opened.extractfile(member)
                ):
                    texts[member.name] = file.read(4096).decode()
            # gzip's checksum comes at the very end.
            while opened.fileobj and opened.fileobj.read(2**20):
                pass
        manifest = json.loads(texts[archive.MANIFEST])
        if manifest["format"] > FORMAT:
            raise newer_format("The backup", manifest["format"], str(path))
        if manifest["cluster"] != cluster.name:
            raise ValueError(f"it is of the cluster {manifest['cluster']}")
        return manifest["time"], texts.get("own/id", "").strip()
    except (
        OSError,
        EOFError,
        zlib.error,
        tarfile.TarError,
        ValueError,
        KeyError,
        TypeError,
    ) as error:
        message = f"It is not a whole backup of {cluster.name}: {error}."
        remedy = "Give a file that `hpcdeploy backup` wrote."
        raise BadInput(Problem("bad-backup", message, remedy, file=str(path))) from None


def restore(request: RestoreRequest, listener: Listener) -> RestoreResult:
    result = RestoreResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        hosts = selected_hosts(cluster, None)
        made, cluster_id = _contents(request.archive, cluster)
        state = wanted(cluster, listener, write_locks=True)
        problems: list[Problem] = []
        with locked(cluster, "restore", history.pattern(cluster), problems) as lock:
            result.add(problems)
            if not lock:
                return result
            _refuse_other_clusters(cluster, cluster_id)
            _put_back(cluster, request, made, listener)
            result.restored = made
        # The lock is taken anew, so that the entry follows those that have just come back.
        with ChangeRun(result, listener, cluster, "restore", request.options) as run:
            run.make(cluster, state.parts, hosts, state, ["scheduler"])
        run.validate(cluster, hosts)
    return result


def _refuse_other_clusters(cluster: Cluster, cluster_id: str) -> None:
    managed = [name for name, host in cluster.hosts.items() if host.group.manage]
    ids, _ = run_on_each(cluster, managed, Run(f"cat -- {identity.id_file(cluster)}"))
    if strangers := [host for host, own in ids.items() if cluster_id and own != cluster_id]:
        message = f"{fold(strangers)}: these belong to another cluster named {cluster.name}."
        raise BadInput(Problem("other-cluster", message, "Give that cluster's backup."))


def _put_back(cluster: Cluster, request: RestoreRequest, made: str, listener: Listener) -> None:
    host, saved = _controller(cluster)
    own = state_folder(cluster)
    signs = (
        f"ls -A {own}/history {own}/secrets {saved.folder} 2>/dev/null | grep -v ':$' | grep -c ."
    )
    found, failed = run_on_each(cluster, [host], Run(f"{signs} || true"))
    if failed:
        raise Failure(Problem("restore", f"Cannot reach {host}: {failed[host]}.", "Mend that."))
    if found[host] != "0" and not request.options.yes:
        listener.confirm(
            f"{host} has a history, keys or a queue. This replaces them with those of {made}, "
            "and ends the jobs that began since"
        )
    others = [other.name for other in cluster.with_role("controller") if other.name != host]
    if failed := run_on_each(cluster, others, Run(saved.stop, 120))[1]:
        message = f"The scheduler cannot be stopped on {fold(failed)}."
        raise Failure(Problem("restore", message, "Stop it there, or switch that host off."))
    aside = f"{own}/before-restore-{timestamp().replace(':', '')}"
    listener.say(f"Restoring {host} to {made}. Whatever that replaces is kept in {aside}")
    try:
        with request.archive.open("rb") as file:
            arguments = (own, saved.folder, saved.stop, aside)
            transport.current.stream(cluster, host, archive.receive, *arguments, source=file)
    except transport.Unreachable as error:
        message = f"{host} was not restored: {str(error).rstrip('.')}."
        raise Failure(Problem("restore", message, "Mend that, and try again.")) from None
