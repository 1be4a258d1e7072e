"""One apply at a time. The lock is a process on the controller, which ends when this one does."""

import base64
import contextlib
import getpass
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

from hpcdeploy.probe import lock as on_host
from hpcdeploy.probe.question import MARKER
from hpcdeploy.problems import Failure, Problem
from hpcdeploy.remote.ask import cause, python_command, unreachable_problems
from hpcdeploy.remote.bundle import bundle
from hpcdeploy.remote.route import SSH_ENVIRONMENT
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.parts import state_folder

_CANDIDATES = 3
_READ_PROGRAM = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"


def keepers(cluster: Cluster) -> list[str]:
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


class _Unreachable(Exception):
    pass


class Lock:
    def __init__(self, cluster: Cluster, host: str, command: str, pattern: str) -> None:
        """Raises _Unreachable, or Failure if someone else holds it."""
        self.host = host
        self._arguments = cluster, host, command, pattern
        # Whether this run reboots the host, and so has to take the lock again.
        self.outlasts_reboot = False
        self._take(*self._arguments)

    def _take(self, cluster: Cluster, host: str, command: str, pattern: str) -> None:
        path = (
            f"/run/hpcdeploy-{cluster.name}.lock"
            if cluster.spec.become
            else f"{state_folder(cluster)}/lock"
        )
        holder = (
            f"{admin()} (`{command}`, process {os.getpid()}, "
            f"since {time.strftime('%F %T UTC', time.gmtime())})"
        )
        self._sending, self._ended = threading.Lock(), threading.Event()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # In a session of its own, so that it outlasts Ctrl-C until the history is written.
            self._process = subprocess.Popen(
                python_command(cluster, host, "-c", _READ_PROGRAM),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=os.environ | SSH_ENVIRONMENT,
                start_new_session=True,
            )
        except FileNotFoundError as error:
            raise _Unreachable(f"this machine has no {error.filename}") from None
        try:
            self._send(
                json.dumps(
                    f"{bundle((on_host.__name__,))}\nhold({path!r}, {holder!r}, {pattern!r})"
                )
            )
            if not (reply := self._reply()):
                self._errors.seek(0)
                raise _Unreachable(cause(self._errors.read(), self._process.wait()))
            if not reply["held"]:
                message = (
                    f"{reply['holder'] or 'Another admin'} holds the lock of "
                    f"{cluster.name}, on {host}."
                )
                remedy = (
                    f"Wait for that run. The lock frees itself within {on_host.SILENCE_SECONDS} s "
                    "of its death."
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

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with self._sending, contextlib.suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _reply(self) -> Any:
        # Login scripts may print too.
        lines = (line for line in self._process.stdout or () if line.startswith(MARKER.encode()))
        return next((json.loads(line.removeprefix(MARKER.encode())) for line in lines), None)

    def _keep_alive(self, ended: threading.Event) -> None:
        while not ended.wait(on_host.SILENCE_SECONDS / 12):
            self._send("")

    def require(self) -> None:
        if self._process.poll() is not None and self.outlasts_reboot:
            self.outlasts_reboot = False
            self.release()
            with contextlib.suppress(_Unreachable):
                self._take(*self._arguments)
        if self._process.poll() is not None:
            message = f"The connection to {self.host} was lost, and the lock with it."
            raise Failure(Problem("lock-lost", message, "Run the command again to finish."))

    def store(self, path: str, content: bytes) -> str | None:
        """Gives the reason if it fails."""
        self._send(json.dumps({"path": path, "content": base64.b64encode(content).decode()}))
        error: str | None = (self._reply() or {"error": "the connection was lost"})["error"]
        return error

    def release(self) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        self._send("release")
        with self._errors, self._sending:
            try:
                self._process.communicate(timeout=5)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()


@contextlib.contextmanager
def locked(
    cluster: Cluster, command: str, pattern: str, problems: list[Problem]
) -> Iterator[Lock | None]:
    """Gives None where nothing may be changed: if nothing is managed, or, with an error in
    `problems`, none answers.
    """
    lock, silent = None, {}
    for host in keepers(cluster):
        try:
            lock = Lock(cluster, host, command, pattern)
            break
        except _Unreachable as error:
            silent[host] = str(error)
    if not lock:
        if silent:
            (first, *_) = unreachable_problems(cluster, silent)
            problems.append(
                Problem("no-lock", f"The lock cannot be taken. {first.message}", first.remedy)
            )
        yield None
        return
    try:
        if silent:
            message = (
                f"{next(iter(silent))} does not answer, so {lock.host} holds the lock, "
                "and no history is kept."
            )
            problems.append(
                Problem("no-history", message, "Apply again once it is back.", "warning")
            )
        if lock.taken_from:
            message = f"The run of {lock.taken_from} ended without giving the lock back."
            problems.append(Problem("lock-recovered", message, "This one takes over.", "warning"))
        yield lock
    finally:
        lock.release()
