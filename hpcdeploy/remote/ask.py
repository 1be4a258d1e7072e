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
from hpcdeploy.probe.question import AT_ONCE, MARKER, Question
from hpcdeploy.problems import Problem
from hpcdeploy.remote.bundle import bundle
from hpcdeploy.remote.route import SSH_ENVIRONMENT, route
from hpcdeploy.spec.cluster import Cluster

FAN_OUT = 64
A = TypeVar("A")

_REMEDIES = {
    "Host key verification failed": "Check the host's key, and add it to your known hosts by logging in once with ssh.",
    "Permission denied": "Check `ssh.user` and `ssh.identity_file`, or load your key into ssh-agent.",
    "sudo:": "Give the login sudo without a password, log in as root, or set `become: false`.",
    "python3:": "Install python3 (3.9 or later) on the host.",
    "resolve hostname": "Give the host an address in the cluster file, or make its name resolve.",
}


class Unknown(Exception):
    """A question that the host could not answer."""


class Answers:
    def __init__(self, replies: dict[Question[Any], dict[str, Any]], sent: float, received: float) -> None:
        self._replies = replies
        # By this machine's clock.
        self.sent, self.received = sent, received

    def __getitem__(self, question: Question[A]) -> A:
        reply = self._replies[question]
        if "error" in reply:
            raise Unknown(reply["error"])
        return typing.cast(A, adapter(answer_type(question)).validate_python(reply["value"]))


_answer_type: Callable[[Any], Any] = cache(lambda kind: typing.get_type_hints(kind.answer)["return"])
adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def answer_type(question: Question[A]) -> type[A]:
    return typing.cast(type[A], _answer_type(type(question)))


@dataclass(frozen=True)
class Round:
    answers: dict[str, Answers]
    unreachable: dict[str, str]


def ask(cluster: Cluster, questions: Mapping[str, Iterable[Question[Any]]], together: int = 1) -> Round:
    """Hosts are asked in the order given. Any `together` that follow each other can be asked at the same time."""
    pool = ThreadPoolExecutor(max(FAN_OUT, together))
    try:
        futures = {host: pool.submit(_ask, cluster, host, list(dict.fromkeys(q))) for host, q in questions.items()}
        outcomes = {host: future.result() for host, future in futures.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return Round(
        {host: outcome for host, outcome in outcomes.items() if isinstance(outcome, Answers)},
        {host: outcome for host, outcome in outcomes.items() if isinstance(outcome, str)},
    )


def _ask(cluster: Cluster, host: str, questions: list[Question[Any]]) -> Answers | str:
    limits = [question.time_limit() for question in questions]
    seconds = 30 + max(limits, default=0) + sum(limits) / AT_ONCE
    modules = sorted({Question.__module__, *(type(question).__module__ for question in questions)})
    program = f"{bundle(tuple(modules))}\nos.environ['HPCDEPLOY_HOST'] = {host!r}\nserve({questions!r})\n"
    sent = time.time()
    try:
        command, environment = _command(cluster, host), os.environ | SSH_ENVIRONMENT
        done = subprocess.run(command, input=program.encode(), env=environment, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return f"no answer in {seconds:.0f} s"
    except FileNotFoundError as error:
        return f"this machine has no {error.filename}"
    # Login scripts may print before the probe does.
    _, found, reply = done.stdout.rpartition(MARKER.encode())
    if done.returncode or not found:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        # Through a jump host the last line only says that the connection closed.
        said = [line for line in said if any(cue in line for cue in _REMEDIES)] or said
        return said[-1].strip() if said else f"exit status {done.returncode}"
    return Answers(dict(zip(questions, json.loads(reply.partition(b"\n")[0]), strict=True)), sent, time.time())


def _command(cluster: Cluster, host: str) -> list[str]:
    way = route(cluster, cluster.hosts[host])
    python = ["python3" if way else sys.executable, "-I", "-S", "-B", "-"]
    if way is None:
        return ["sudo", "-n", *python] if cluster.spec.become and os.getuid() else python
    command = " ".join(python)
    if cluster.spec.become:
        command = shlex.join(["sh", "-c", f'[ "$(id -u)" = 0 ] && exec {command}; exec sudo -n {command}'])
    return [*way.ssh_command(), command]


def unreachable_problems(cluster: Cluster, unreachable: Mapping[str, str]) -> list[Problem]:
    """One problem for each cause."""
    causes: dict[str, list[str]] = {}
    for name, said in unreachable.items():
        way = route(cluster, cluster.hosts[name])
        causes.setdefault(said.replace(f"host {way.address} ", "host ") if way else said, []).append(name)
    otherwise = "Check that the host is up and that ssh reaches it."
    if cluster.connection == "lab":
        otherwise = f"As root, start the lab's hosts with `hpcdeploy lab up {shlex.quote(str(cluster.document.path))}`."
    return [
        Problem(
            "unreachable",
            f"Cannot reach {fold(hosts)}: {said.rstrip('.')}.",
            next((r for cue, r in _REMEDIES.items() if cue in said and cluster.connection != "lab"), otherwise),
        )
        for said, hosts in causes.items()
    ]
