"""Puts questions to many hosts at once, in one round trip each."""

import json
import os
import shlex
import subprocess
import sys
import typing
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from hpcdeploy import probe
from hpcdeploy.hostlist import fold
from hpcdeploy.probe.question import AT_ONCE, MARKER, Question
from hpcdeploy.problems import Problem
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
    def __init__(self, replies: dict[Question[Any], dict[str, Any]]) -> None:
        self._replies = replies

    def __getitem__(self, question: Question[A]) -> A:
        reply = self._replies[question]
        if "error" in reply:
            raise Unknown(reply["error"])
        return typing.cast(A, _adapter(question.answer.__func__).validate_python(reply["value"]))  # type: ignore[attr-defined]


@cache
def _adapter(answer: Any) -> TypeAdapter[Any]:
    return TypeAdapter(typing.get_type_hints(answer)["return"])


@dataclass(frozen=True)
class Round:
    answers: dict[str, Answers]
    unreachable: dict[str, str]


def ask(cluster: Cluster, questions: Mapping[str, Iterable[Question[Any]]]) -> Round:
    pool = ThreadPoolExecutor(FAN_OUT)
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
    program = f"{_probe_source()}\nos.environ['HPCDEPLOY_HOST'] = {host!r}\nserve({questions!r})\n"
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
    return Answers(dict(zip(questions, json.loads(reply.partition(b"\n")[0]), strict=True)))


def _command(cluster: Cluster, host: str) -> list[str]:
    way = route(cluster, cluster.hosts[host])
    python = ["python3" if way else sys.executable, "-I", "-S", "-B", "-"]
    if way is None:
        return ["sudo", "-n", *python] if cluster.spec.become and os.getuid() else python
    command = " ".join(python)
    if cluster.spec.become:
        command = shlex.join(["sh", "-c", f'[ "$(id -u)" = 0 ] && exec {command}; exec sudo -n {command}'])
    return [*way.ssh_command(), command]


@cache
def _probe_source() -> str:
    """A program that makes the probe's modules in memory and imports all their names."""
    lines = ["import os, sys, types"]
    files = sorted(Path(probe.__file__).parent.glob("[a-z]*.py"), key=lambda file: file.stem != "question")
    for file in files:
        name = f"{probe.__name__}.{file.stem}"
        lines += [
            f"module = sys.modules[{name!r}] = types.ModuleType({name!r})",
            f"exec({file.read_text('utf-8')!r}, vars(module))",
            f"from {name} import *",
        ]
    return "\n".join(lines)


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
