"""Starts Python on hosts: over SSH, through a gateway, or on this machine.

All of hpcdeploy but Ansible reaches hosts through `current`. Tests put simulated hosts there.
"""

import contextlib
import json
import os
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from hpcdeploy.agent.probe.question import AT_ONCE, MARKER, Question
from hpcdeploy.remote import fan_out, sharing
from hpcdeploy.remote.packer import pack
from hpcdeploy.remote.route import SSH_ENVIRONMENT, gateway_of, route
from hpcdeploy.spec.cluster import Cluster

_ISOLATED = ("-I", "-S", "-B")
# Prints a Python that is new enough, without starting one. EL 8's python3 is 3.6.
FIND_PYTHON = (
    "for name in /usr/bin/python3 python3 python3.14 python3.13 python3.12 python3.11 python3.10 "
    'python3.9; do path=$(command -v $name) && case $(readlink -f "$path") in '
    '(*3.[0-8]) ;; (*) echo "$path"; exit 0 ;; esac; done; '
    'echo "python3: there is none of 3.9 or later" >&2; exit 127'
)
_READ_PROGRAM = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"
_READY = "hpcdeploy-ready"
# The program runs only after a second line, so it is safe to try another connection until then.
_READ_AND_WAIT = (
    "import json, sys; program = json.loads(sys.stdin.buffer.readline()); "
    f"print({_READY!r}, flush=True); sys.stdin.buffer.readline() and exec(program)"
)
# For a connection that was kept open. Its host may have died since.
_SECONDS_TO_ANSWER = 5

# By what ssh, sudo or the shell says.
REMEDIES = {
    "Host key verification failed": (
        "Check the host's key, and add it to your known hosts by logging in once with ssh."
    ),
    "Permission denied": (
        "Check `ssh.user` and `ssh.identity_file`, or load your key into ssh-agent."
    ),
    "sudo:": "Give the login sudo without a password, log in as root, or set `become: false`.",
    "ClusterShell": (
        "Install ClusterShell 1.9 or later for the gateway's python3, or use `ssh.jump` instead."
    ),
    "python3:": "Install python3 (3.9 or later) on the host.",
    "resolve hostname": "Give the host an address in the cluster file, or make its name resolve.",
}


class Unreachable(Exception):
    """The text says why."""


@dataclass(frozen=True)
class Reply:
    # A `value` or an `error` for each question, in their order.
    answers: list[dict[str, Any]]
    # By this machine's clock.
    sent: float
    received: float
    # How long each question took.
    seconds: Sequence[float] = ()


@dataclass(frozen=True)
class Query:
    """The questions for one host."""

    host: str
    questions: list[Question[Any]]

    @property
    def seconds(self) -> float:
        limits = [question.time_limit() for question in self.questions]
        return 30 + max(limits, default=0) + sum(limits) / AT_ONCE

    @property
    def program(self) -> bytes:
        modules = {Question.__module__}.union(*(question.modules() for question in self.questions))
        last = f"os.environ['HPCDEPLOY_HOST'] = {self.host!r}\nserve({self.questions!r})"
        return f"{pack(*sorted(modules))}{last}\n".encode()

    def read(
        self,
        code: int | None,
        out: bytes,
        err: bytes,
        sent: float,
        received: float,
        known: dict[bytes, Any],
    ) -> Reply | str:
        """`known` has the answers that were read before. Hosts share those that are the same."""
        if code is None:
            return f"no answer in {self.seconds:.0f} s"
        # Login scripts may print before the probe does.
        _, found, reply = out.rpartition(f"\n{MARKER}".encode())
        if code or not found:
            return _cause(err, code)
        seconds, *texts = reply.partition(b"\n")[0].split(b"\t")
        known.update((text, json.loads(text)) for text in texts if text not in known)
        return Reply([known[text] for text in texts], sent, received, json.loads(seconds))


class Session:
    """A program that stays running on a host. It reads lines, and replies in JSON."""

    def __init__(self, command: list[str]) -> None:
        self._sending = threading.Lock()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # In a session of its own, so that it outlasts Ctrl-C until the history is written.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=os.environ | SSH_ENVIRONMENT,
                start_new_session=True,
            )
        except FileNotFoundError as error:
            raise Unreachable(f"this machine has no {error.filename}") from None

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def is_ready(self, seconds: float) -> bool:
        """Waits for the host to say that it has the whole program."""
        assert self._process.stdout
        out = self._process.stdout.fileno()
        printed = b""
        while f"{_READY}\n".encode() not in printed:
            if not select.select([out], [], [], seconds)[0] or not (more := os.read(out, 2**16)):
                return False
            printed += more
        return True

    def abandon(self) -> None:
        """It does not wait for its pipes to close, which a kept connection holds too."""
        with self._errors, contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def send(self, line: str) -> None:
        assert self._process.stdin
        with self._sending, contextlib.suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def receive(self) -> Any:
        """Raises Unreachable if the program ends first."""
        for line in self._process.stdout or ():
            # Login scripts may print too.
            if line.startswith(MARKER.encode()):
                return json.loads(line.removeprefix(MARKER.encode()))
        code = self._process.wait()
        self._errors.seek(0)
        raise Unreachable(_cause(self._errors.read(), code))

    def close(self) -> None:
        with self._errors, self._sending:
            try:
                self._process.communicate(timeout=5)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()


class Transport:
    def ask(
        self, cluster: Cluster, queries: Sequence[Query], together: int
    ) -> dict[str, Reply | str]:
        """Gives each host's reply, or why it was not reached."""
        by_gateway: dict[str, list[Query]] = {}
        direct = []
        for query in queries:
            gateway = gateway_of(cluster, cluster.hosts[query.host])
            # Hosts that test each other are reached directly, since only this machine can start
            # them together.
            if gateway and together == 1:
                by_gateway.setdefault(gateway, []).append(query)
            else:
                direct.append(query)
        replies: dict[str, Reply | str] = {}
        known: dict[bytes, Any] = {}
        pool = ThreadPoolExecutor(len(by_gateway) or 1)
        try:
            relayed = [pool.submit(_relay, cluster, *item, known) for item in by_gateway.items()]
            talks = (_talk(cluster, query, replies, known) for query in direct)
            fan_out.run(talks, max(fan_out.width(), together), os.environ | SSH_ENVIRONMENT)
            for future in relayed:
                replies |= future.result()
            return replies
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def start(
        self, cluster: Cluster, host: str, function: Callable[..., None], *arguments: str
    ) -> Session:
        """Calls a function of the probe on a host."""
        source = json.dumps(f"{pack(function.__module__)}{function.__name__}(*{arguments!r})")
        way = route(cluster, cluster.hosts[host])
        if way and (socket := sharing.socket_of(cluster, way)) and socket.exists():
            program, *rest = _python_command(cluster, host, "-c", _READ_AND_WAIT)
            session = Session([program, *sharing.options(socket), *rest])
            session.send(source)
            if session.is_ready(_SECONDS_TO_ANSWER):
                session.send("")
                return session
            session.abandon()
            socket.unlink(missing_ok=True)
        session = Session(_python_command(cluster, host, "-c", _READ_PROGRAM))
        session.send(source)
        return session

    def stream(
        self,
        cluster: Cluster,
        host: str,
        function: Callable[..., None],
        *arguments: str,
        source: BinaryIO | None = None,
        sink: BinaryIO | None = None,
    ) -> None:
        """Calls a function that reads `source`, or that writes to `sink` after a marker's line.

        Raises Unreachable if it fails.
        """
        program = f"{pack(function.__module__)}{function.__name__}(*{arguments!r})"
        command = _python_command(cluster, host, "-c", _READ_PROGRAM)
        variables = os.environ | SSH_ENVIRONMENT
        with tempfile.TemporaryFile() as errors:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen(command, **pipes, stderr=errors, env=variables) as process:
                assert process.stdin and process.stdout
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(f"{json.dumps(program)}\n".encode())
                    if source:
                        shutil.copyfileobj(source, process.stdin)
                # Login scripts may print before it does.
                if any(line.startswith(MARKER.encode()) for line in process.stdout) and sink:
                    shutil.copyfileobj(process.stdout, sink)
            if process.returncode:
                errors.seek(0)
                raise Unreachable(_cause(errors.read(), process.returncode))


current = Transport()


def _talk(
    cluster: Cluster, query: Query, replies: dict[str, Reply | str], known: dict[bytes, Any]
) -> fan_out.Talk:
    alone = fan_out.Exchange(
        _python_command(cluster, query.host, "-c", _READ_AND_WAIT),
        first=f"{json.dumps(query.program.decode())}\n".encode(),
        cue=f"{_READY}\n".encode(),
        then=b"\n",
        seconds_to_cue=query.seconds,
        seconds=query.seconds,
    )
    way = route(cluster, cluster.hosts[query.host])
    sent = time.time()
    if way and (socket := sharing.socket_of(cluster, way)):
        was_open = socket.exists()
        program, *rest = alone.command
        ended = yield replace(
            alone,
            command=[program, *sharing.options(socket), *rest],
            seconds_to_cue=_SECONDS_TO_ANSWER if was_open else query.seconds,
            # The lock may come to use this connection, and so its proxy.
            in_own_session=True,
        )
        # Where it shares a connection, ssh does not pass on why a proxy failed.
        lacks_the_cause = way.arguments and time.time() - sent < _SECONDS_TO_ANSWER
        if not ended.was_cued and (was_open or lacks_the_cause):
            socket.unlink(missing_ok=True)
            sent = time.time()
            ended = yield alone
    else:
        ended = yield alone
    replies[query.host] = query.read(ended.code, ended.out, ended.err, sent, time.time(), known)


def _relay(
    cluster: Cluster, gateway: str, queries: list[Query], known: dict[bytes, Any]
) -> dict[str, Reply | str]:
    from hpcdeploy.remote import gateways

    way = route(cluster, cluster.hosts[gateway])
    assert way
    sent = time.time()
    work = []
    for query in queries:
        onward = route(cluster, cluster.hosts[query.host], from_gateway=True)
        assert onward
        command = [*onward.ssh_command(), _remote_command(cluster, "-")]
        work.append(gateways.Work(command, query.program, query.seconds))
    results = gateways.relay(way.ssh_command(), work, fan_out.width())
    return {
        query.host: query.read(done.code, done.out, done.err, sent, done.ended, known)
        if done.reached
        else f"its gateway {gateway} fails: {_cause(done.err, 1)}"
        for query, done in zip(queries, results, strict=True)
    }


def _cause(errors: bytes, code: int) -> str:
    said = errors.decode(errors="replace").strip().splitlines()
    # Through a jump host the last line only says that the connection closed.
    said = [line for line in said if any(cue in line for cue in REMEDIES)] or said
    return said[-1].strip() if said else f"exit status {code}"


def _python_command(cluster: Cluster, host: str, *arguments: str) -> list[str]:
    """Runs Python on a host, as root unless the file says otherwise."""
    if way := route(cluster, cluster.hosts[host]):
        return [*way.ssh_command(), _remote_command(cluster, *arguments)]
    sudo = ["sudo", "-n"] if cluster.spec.become and os.getuid() else []
    return [*sudo, sys.executable, *_ISOLATED, *arguments]


def _remote_command(cluster: Cluster, *arguments: str) -> str:
    command = f'"$python" {shlex.join([*_ISOLATED, *arguments])}'
    start = f"exec {command}"
    if cluster.spec.become:
        start = f'[ "$(id -u)" = 0 ] && {start}; exec sudo -n {command}'
    return shlex.join(["sh", "-c", f"python=$({FIND_PYTHON}) || exit; {start}"])
