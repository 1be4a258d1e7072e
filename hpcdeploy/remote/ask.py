"""Puts questions to many hosts at once, in one round trip each."""

import re
import shlex
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Bundle, Question
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.log import LOG
from hpcdeploy.base.problems import Problem
from hpcdeploy.remote import transport
from hpcdeploy.remote.logged import LoggedRound
from hpcdeploy.spec.cluster import Cluster

A = TypeVar("A")


class Unknown(Exception):
    """A question that the host could not answer."""


class Answers:
    def __init__(
        self, replies: dict[Question[Any], dict[str, Any]], sent: float, received: float
    ) -> None:
        self._replies = replies
        self._bundles = [question for question in replies if isinstance(question, Bundle)]
        # By this machine's clock.
        self.sent = sent
        self.received = received

    def __contains__(self, question: Question[Any]) -> bool:
        return question in self._replies

    def identity(self, bundle: Bundle) -> int:
        """The same for hosts of one round that gave the same answer."""
        return id(self._replies[bundle])

    def _reply(self, question: Question[Any]) -> dict[str, Any]:
        if question not in self._replies:
            for bundle in self._bundles:
                if (place := bundle.places.get(question)) is not None:
                    whole = self._replies[bundle]
                    return whole if "error" in whole else whole["value"][place]
        return self._replies[question]

    def __getitem__(self, question: Question[A]) -> A:
        reply = self._reply(question)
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
    queries = [transport.Query(host, list(dict.fromkeys(own))) for host, own in questions.items()]
    replies = transport.current.ask(cluster, queries, together)
    asked = Round({}, {})
    for query in queries:
        reply = replies[query.host]
        LOG.debug("%s", LoggedRound(query, reply))
        if isinstance(reply, str):
            asked.unreachable[query.host] = _cause(cluster, reply)
        else:
            by_question = dict(zip(query.questions, reply.answers, strict=True))
            asked.answers[query.host] = Answers(by_question, reply.sent, reply.received)
    return asked


def _cause(cluster: Cluster, said: str) -> str:
    """Without the host's address, so that hosts with the same cause share one line."""
    if cluster.connection == "lab" and "open user config file" in said:
        return "the lab is not up"
    said = re.sub(r"connect to host \S+ port", "connect to port", said)
    return re.sub(r"(resolve hostname) \S+:", r"\1:", said)


def run_on(cluster: Cluster, host: str, *commands: Run) -> list[str]:
    """Gives what each printed. Raises Unknown, with the reason, unless all succeed."""
    answers = ask(cluster, {host: commands}).of(host)
    outputs = [answers[command] for command in commands]
    if failed := [output for output in outputs if output.code]:
        raise Unknown(failed[0].gist())
    return [output.out for output in outputs]


def run_on_each(
    cluster: Cluster, hosts: Collection[str], command: Run
) -> tuple[dict[str, str], dict[str, str]]:
    """What it printed where it succeeded, and why it failed elsewhere."""
    asked = ask(cluster, {host: [command] for host in hosts})
    printed = {}
    failed = {}
    for host in hosts:
        try:
            output = asked.of(host)[command]
            if output.code:
                raise Unknown(output.gist())
            printed[host] = output.out.strip()
        except Unknown as error:
            failed[host] = str(error)
    return printed, failed


def unreachable_problems(cluster: Cluster, unreachable: Mapping[str, str]) -> list[Problem]:
    """One problem for each cause."""
    causes: dict[str, list[str]] = {}
    for name, said in unreachable.items():
        causes.setdefault(said, []).append(name)
    return [
        Problem(
            "unreachable",
            f"Cannot reach {fold(hosts)}: {said.rstrip('.')}.",
            _remedy(cluster, said),
        )
        for said, hosts in causes.items()
    ]


def _remedy(cluster: Cluster, said: str) -> str:
    if cluster.connection == "lab":
        file = shlex.quote(str(cluster.document.path))
        return f"As root, start the lab's hosts with `hpcdeploy lab up {file}`, or end their fault."
    known = (remedy for cue, remedy in transport.REMEDIES.items() if cue in said)
    return next(known, "Check that the host is up and that ssh reaches it.")
