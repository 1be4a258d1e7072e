"""Puts questions to many hosts at once, in one round trip each."""

import json
import os
import shlex
import subprocess
import sys
import time
import typing
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from hpcdeploy.hostlist import fold
from hpcdeploy.probe.command import Run
from hpcdeploy.probe.question import AT_ONCE, MARKER, Question
from hpcdeploy.problems import Problem
from hpcdeploy.remote.bundle import bundle
from hpcdeploy.remote.route import SSH_ENVIRONMENT, gateway_of, route
from hpcdeploy.spec.cluster import Cluster

FAN_OUT = 64
A = TypeVar("A")
_ALONE = ("-I", "-S", "-B")

_REMEDIES = {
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


class Unknown(Exception):
    """A question that the host could not answer."""


class Answers:
    def __init__(
        self, replies: dict[Question[Any], dict[str, Any]], sent: float, received: float
    ) -> None:
        self._replies = replies
        # By this machine's clock.
        self.sent, self.received = sent, received

    def __getitem__(self, question: Question[A]) -> A:
        reply = self._replies[question]
        if "error" in reply:
            raise Unknown(reply["error"])
        return typing.cast(A, adapter(answer_type(question)).validate_python(reply["value"]))


_answer_type: Callable[[Any], Any] = cache(
    lambda kind: typing.get_type_hints(kind.answer)["return"]
)
adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def answer_type(question: Question[A]) -> type[A]:
    return typing.cast(type[A], _answer_type(type(question)))


@dataclass(frozen=True)
class Round:
    answers: dict[str, Answers]
    unreachable: dict[str, str]

    def of(self, host: str) -> Answers:
        """Raises Unknown, with the reason, if the host was not reached."""
        if host in self.unreachable:
            raise Unknown(self.unreachable[host])
        return self.answers[host]


def ask(
    cluster: Cluster, questions: Mapping[str, Iterable[Question[Any]]], together: int = 1
) -> Round:
    """Hosts are asked in the order given.

    Any `together` that follow each other can be asked at the same time.
    """
    errands = {host: _Errand(host, list(dict.fromkeys(own))) for host, own in questions.items()}
    behind: dict[str | None, list[_Errand]] = {}
    for host, errand in errands.items():
        # Hosts that test each other are reached directly, since only this machine can start them
        # together.
        behind.setdefault(
            gateway_of(cluster, cluster.hosts[host]) if together == 1 else None, []
        ).append(errand)
    direct = behind.pop(None, [])
    pool = ThreadPoolExecutor(max(FAN_OUT, together) + len(behind))
    try:
        futures = [
            pool.submit(_relay, cluster, str(gateway), own) for gateway, own in behind.items()
        ]
        futures += [pool.submit(_send, cluster, errand) for errand in direct]
        found = {host: outcome for future in futures for host, outcome in future.result().items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return Round(
        {host: outcome for host in errands if isinstance(outcome := found[host], Answers)},
        {host: outcome for host in errands if isinstance(outcome := found[host], str)},
    )


def run_on(cluster: Cluster, host: str, *commands: Run) -> list[str]:
    """Gives what each printed. Raises Unknown, with the reason, unless all succeed."""
    answers = ask(cluster, {host: commands}).of(host)
    outputs = [answers[command] for command in commands]
    if failed := [output for output in outputs if output.code]:
        raise Unknown(failed[0].gist())
    return [output.out for output in outputs]


@dataclass(frozen=True)
class _Errand:
    host: str
    questions: list[Question[Any]]

    @property
    def seconds(self) -> float:
        limits = [question.time_limit() for question in self.questions]
        return 30 + max(limits, default=0) + sum(limits) / AT_ONCE

    @property
    def program(self) -> bytes:
        modules = sorted(
            {Question.__module__, *(type(question).__module__ for question in self.questions)}
        )
        last = f"os.environ['HPCDEPLOY_HOST'] = {self.host!r}\nserve({self.questions!r})"
        return f"{bundle(tuple(modules))}\n{last}\n".encode()

    def read(
        self, code: int | None, out: bytes, err: bytes, sent: float, received: float
    ) -> Answers | str:
        if code is None:
            return f"no answer in {self.seconds:.0f} s"
        # Login scripts may print before the probe does.
        _, found, reply = out.rpartition(MARKER.encode())
        if code or not found:
            return cause(err, code)
        return Answers(
            dict(zip(self.questions, json.loads(reply.partition(b"\n")[0]), strict=True)),
            sent,
            received,
        )


def _send(cluster: Cluster, errand: _Errand) -> dict[str, Answers | str]:
    command, program, sent = python_command(cluster, errand.host, "-"), errand.program, time.time()
    try:
        environment = os.environ | SSH_ENVIRONMENT
        done = subprocess.run(
            command, input=program, env=environment, capture_output=True, timeout=errand.seconds
        )
    except subprocess.TimeoutExpired:
        return {errand.host: errand.read(None, b"", b"", sent, time.time())}
    except FileNotFoundError as error:
        return {errand.host: f"this machine has no {error.filename}"}
    return {errand.host: errand.read(done.returncode, done.stdout, done.stderr, sent, time.time())}


def _relay(cluster: Cluster, gateway: str, errands: list[_Errand]) -> dict[str, Answers | str]:
    from hpcdeploy.remote import gateways

    way, sent, work = route(cluster, cluster.hosts[gateway]), time.time(), []
    assert way
    for errand in errands:
        onward = route(cluster, cluster.hosts[errand.host], from_gateway=True)
        assert onward
        work.append(
            gateways.Work(
                [*onward.ssh_command(), _remote(cluster, "-")], errand.program, errand.seconds
            )
        )
    results = gateways.relay(way.ssh_command(), work, FAN_OUT)
    return {
        errand.host: errand.read(done.code, done.out, done.err, sent, done.ended)
        if done.reached
        else f"its gateway {gateway} fails: {cause(done.err, 1)}"
        for errand, done in zip(errands, results, strict=True)
    }


def cause(errors: bytes, code: int) -> str:
    said = errors.decode(errors="replace").strip().splitlines()
    # Through a jump host the last line only says that the connection closed.
    said = [line for line in said if any(cue in line for cue in _REMEDIES)] or said
    return said[-1].strip() if said else f"exit status {code}"


def python_command(cluster: Cluster, host: str, *arguments: str) -> list[str]:
    """Runs Python on a host, as root unless the file says otherwise."""
    if way := route(cluster, cluster.hosts[host]):
        return [*way.ssh_command(), _remote(cluster, *arguments)]
    return [
        *(["sudo", "-n"] if cluster.spec.become and os.getuid() else []),
        sys.executable,
        *_ALONE,
        *arguments,
    ]


def _remote(cluster: Cluster, *arguments: str) -> str:
    command = shlex.join(["python3", *_ALONE, *arguments])
    if not cluster.spec.become:
        return command
    return shlex.join(["sh", "-c", f'[ "$(id -u)" = 0 ] && exec {command}; exec sudo -n {command}'])


def unreachable_problems(cluster: Cluster, unreachable: Mapping[str, str]) -> list[Problem]:
    """One problem for each cause."""
    causes: dict[str, list[str]] = {}
    for name, said in unreachable.items():
        way = route(cluster, cluster.hosts[name])
        causes.setdefault(
            said.replace(f"host {way.address} ", "host ") if way else said, []
        ).append(name)
    otherwise = "Check that the host is up and that ssh reaches it."
    if cluster.connection == "lab":
        otherwise = (
            "As root, start the lab's hosts with `hpcdeploy lab up "
            f"{shlex.quote(str(cluster.document.path))}`."
        )
    return [
        Problem(
            "unreachable",
            f"Cannot reach {fold(hosts)}: {said.rstrip('.')}.",
            next(
                (r for cue, r in _REMEDIES.items() if cue in said and cluster.connection != "lab"),
                otherwise,
            ),
        )
        for said, hosts in causes.items()
    ]
