"""One apply at a time. The lock is a process on the controller, which ends when this one does."""

import base64
import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator

from hpcdeploy.agent.probe import lock as on_host
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.remote import transport
from hpcdeploy.remote.ask import unreachable_problems
from hpcdeploy.remote.transport import Unreachable
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.lock_hosts import admin, lock_hosts, lock_path


class ClusterLock:
    def __init__(self, cluster: Cluster, host: str, command: str, pattern: str) -> None:
        """Raises Unreachable, or Failure if someone else holds it."""
        self.host = host
        self._arguments = cluster, host, command, pattern
        # Whether this run reboots the host, and so has to take the lock again.
        self.outlasts_reboot = False
        self._take(*self._arguments)

    def _take(self, cluster: Cluster, host: str, command: str, pattern: str) -> None:
        path = lock_path(cluster)
        holder = (
            f"{admin()} (`{command}`, process {os.getpid()}, "
            f"since {time.strftime('%F %T UTC', time.gmtime())})"
        )
        self._ended = threading.Event()
        self._session = transport.current.start(cluster, host, on_host.hold, path, holder, pattern)
        try:
            reply = self._session.receive()
            if not reply["held"]:
                message = f"{reply['holder'] or 'Another admin'} is changing {cluster.name}."
                remedy = (
                    f"Wait for that run. If it has died, {host} notices that within "
                    f"{on_host.SILENCE_SECONDS} s."
                )
                raise Failure(Problem("locked", message, remedy))
        except BaseException:
            self.release()
            raise
        # Who had it and never gave it back.
        self.taken_from: str = reply["holder"]
        # The path and the text of the last file that matches the pattern.
        self.last: tuple[str, str] | None = reply["last"]
        threading.Thread(target=self._keep_alive, args=(self._ended,), daemon=True).start()

    def _keep_alive(self, ended: threading.Event) -> None:
        while not ended.wait(on_host.SILENCE_SECONDS / 12):
            self._session.send("")

    def require(self) -> None:
        if not self._session.alive and self.outlasts_reboot:
            self.outlasts_reboot = False
            self.release()
            with contextlib.suppress(Unreachable):
                self._take(*self._arguments)
        if not self._session.alive:
            message = (
                f"The connection to {self.host} was lost, so other runs are no longer kept out."
            )
            raise Failure(Problem("lock-lost", message, "Run the command again to finish."))

    def store(
        self, path: str, content: bytes, is_state: bool = False, is_entry: bool = False
    ) -> str | None:
        """Gives the reason if it fails."""
        self._session.send(
            json.dumps(
                {
                    "path": path,
                    "content": base64.b64encode(content).decode(),
                    "is_state": is_state,
                    "is_entry": is_entry,
                }
            )
        )
        try:
            error: str | None = self._session.receive()["error"]
        except Unreachable:
            return "the connection was lost"
        return error

    def release(self) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        self._session.send("release")
        self._session.close()


@contextlib.contextmanager
def locked(
    cluster: Cluster, command: str, pattern: str, problems: list[Problem]
) -> Iterator[ClusterLock | None]:
    """Gives None where nothing may be changed: if nothing is managed, or, with an error in
    `problems`, none answers.
    """
    lock, silent = None, {}
    for host in lock_hosts(cluster):
        try:
            lock = ClusterLock(cluster, host, command, pattern)
            break
        except Unreachable as error:
            silent[host] = str(error)
    if not lock:
        if silent:
            (first, *_) = unreachable_problems(cluster, silent)
            problems.append(
                Problem("no-lock", f"Nothing can be changed. {first.message}", first.remedy)
            )
        yield None
        return
    try:
        if silent:
            message = (
                f"{next(iter(silent))} does not answer, so {lock.host} keeps other runs out, "
                "and no history is kept."
            )
            problems.append(
                Problem("no-history", message, "Apply again once it is back.", "warning")
            )
        if lock.taken_from:
            message = f"The run of {lock.taken_from} was cut short."
            problems.append(Problem("lock-recovered", message, "This one takes over.", "warning"))
        yield lock
    finally:
        lock.release()
