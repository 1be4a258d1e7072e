"""The hosts under test, and the means to question them."""

import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from hpcdeploy.agent.health.result import Result, folded, unanswered
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import Describe, Machine
from hpcdeploy.agent.schedulers.interface import Node, Scheduler, SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.checks.engine.charts import Curves, Matrix
from hpcdeploy.checks.engine.registry import all_checks
from hpcdeploy.checks.store.evidence import Evidence, NotRecorded, StoredEvidence
from hpcdeploy.remote.ask import Round, Unknown, answer_type, ask
from hpcdeploy.spec import values
from hpcdeploy.spec.cluster import Cluster, Host

A = TypeVar("A")
TIME_LIMIT = 180
_EPILOG_SECONDS = 20
_PROFILE = (
    "first=$PATH; { . /etc/profile; all=$PATH; set -a; . /etc/environment; set +a; "
    "} >/dev/null 2>&1\n"
    "PATH=$(printf %s \"$first:$PATH:$all\" | awk -v RS=: -v ORS=: '!seen[$0]++'); PATH=${PATH%:}"
)
_OWN_PROFILE = "{ . ~/.bash_profile || . ~/.profile; } >/dev/null 2>&1"


@dataclass(frozen=True)
class Fact(Generic[A]):
    """A question that loads nothing and depends on no other answer.

    All facts are asked in the first round.
    """

    name: str
    question: Question[A]
    wanted_of: Callable[[Host], bool] = lambda host: True


def has_gpus(host: Host) -> bool:
    return bool(host.group.spec.gpus)


class Survey:
    def __init__(
        self,
        cluster: Cluster,
        selected: Sequence[Host],
        evidence: Evidence | None = None,
        facts: Iterable[Fact[Any]] = (),
        seconds: float = TIME_LIMIT,
    ) -> None:
        self.cluster, self.seconds = cluster, seconds
        self.evidence = evidence or Evidence(
            StoredEvidence(
                format=1, cluster=cluster.name, level="quick", only=[], user=None, hosts=[]
            )
        )
        self.doing: Callable[[str], None] = lambda line: None
        # Saves the evidence so far.
        self.checkpoint: Callable[[], None] = lambda: None
        # Whether a person has cut the burn-in short.
        self.stopped = False
        self.charts: list[Matrix | Curves] = []
        # Hosts that an earlier check found unable to run jobs, with the reason. No load is put on
        # them.
        self.unfit: dict[str, str] = {}
        self._stuck: set[str] = set()
        self._selected = {host.name for host in selected}
        # Jobs are submitted from a login host or the controller, whether or not that is under test.
        self._gateways = (
            [*cluster.with_role("login"), *cluster.with_role("controller")]
            if cluster.partitions
            else []
        )
        first: dict[str, list[Question[Any]]] = {
            host.name: [Describe()] for host in (*selected, *self._gateways)
        }
        self._first_facts = set(facts)
        self._facts: dict[str, dict[str, Any]] = {}
        for host in selected:
            first[host.name] += [
                fact.question for fact in self._first_facts if fact.wanted_of(host)
            ]
        self._first = Round({}, {}) if self.evidence.saved_in else ask(cluster, first)
        described = self.evidence.answers(
            "host", Machine, lambda: {h: answer_in(self._first, h, Describe()) for h in first}
        )
        self.machines = {
            name: answer for name, answer in described.items() if not isinstance(answer, Unknown)
        }
        self.unreachable = {
            h: str(a)
            for h, a in described.items()
            if isinstance(a, Unknown) and h in self._selected
        }
        self.hosts = [host for host in selected if host.name in self.machines]

    @property
    def loads(self) -> bool:
        return self.evidence.record.level != "quick"

    def among(self, hosts: Iterable[Host]) -> list[Host]:
        """Those that are under test and reachable."""
        return [
            host for host in hosts if host.name in self._selected and host.name in self.machines
        ]

    def minimum(self, check: str) -> float | None:
        """The file's `min` for a check, in the check's unit."""
        override = self.cluster.spec.checks.get(check)
        if not override or not override.min:
            return None
        unit = all_checks()[check].unit or ""
        return (
            values.bandwidth(override.min) / 1e9
            if unit == "GB/s"
            else float(override.min.removesuffix(unit))
        )

    def fact(self, fact: Fact[A]) -> dict[str, A | Unknown]:
        if fact.name in self._facts:
            return self._facts[fact.name]
        questions = {host.name: fact.question for host in self.hosts if fact.wanted_of(host)}

        def from_first_round() -> dict[str, A | Unknown]:
            return {host: answer_in(self._first, host, fact.question) for host in questions}

        self._facts[fact.name] = self.recorded(
            fact.name, questions, from_first_round if fact in self._first_facts else None
        )
        return self._facts[fact.name]

    def recorded(
        self,
        name: str,
        questions: Mapping[str, Question[A]],
        gather: Callable[[], dict[str, A | Unknown]] | None = None,
    ) -> dict[str, A | Unknown]:
        """Each host's answer to its question, kept as evidence under `name`."""
        if not questions:
            return {}
        kind = answer_type(next(iter(questions.values())))
        answers = self.evidence.answers(name, kind, gather or partial(self.ask, questions))
        if not answers.keys() >= questions.keys():
            raise NotRecorded(name)
        return {host: answers[host] for host in questions}

    def judge(
        self,
        check: str,
        answers: Mapping[str, A | Unknown],
        judge: Callable[[Host, A], Result | None],
    ) -> Iterator[Result]:
        """No answer is a failure."""
        hosts = self.cluster.hosts
        return folded(
            {
                h: unanswered(check, a) if isinstance(a, Unknown) else judge(hosts[h], a)
                for h, a in answers.items()
            }
        )

    def round(self, questions: Mapping[str, Sequence[Question[Any]]], together: int = 1) -> Round:
        """Reaches the hosts, so it belongs inside what `evidence.keep` gathers."""
        assert not self.evidence.saved_in, "saved evidence is judged without the hosts"
        return ask(self.cluster, questions, together)

    def ask(
        self, questions: Mapping[str, Question[A]], together: int = 1
    ) -> dict[str, A | Unknown]:
        asked = self.round({host: [question] for host, question in questions.items()}, together)
        return {host: answer_in(asked, host, question) for host, question in questions.items()}

    def ask_many(
        self, questions: Mapping[str, Sequence[Question[A]]]
    ) -> dict[str, list[A | Unknown]]:
        asked = self.round(questions)
        return {
            host: [answer_in(asked, host, question) for question in own]
            for host, own in questions.items()
        }

    def user_on(self, host: Host) -> str:
        """An ordinary user: the one asked for, the first declared, or the login."""
        machine, users = self.machines[host.name], self.cluster.spec.users
        if self.evidence.record.user:
            return self.evidence.record.user
        if not self.cluster.spec.become:
            return machine.user
        login = "nobody" if machine.login == "root" else machine.login
        return (
            min(users, key=lambda name: users[name].uid)
            if users and not self.cluster.is_retired(host)
            else login
        )

    def as_user(
        self, host: Host, script: str, seconds: float, environment: str | None = None
    ) -> Run:
        """Runs `script` as a user would: with the cluster's variables, and the environment loaded."""
        lines = []
        if self.cluster.spec.become:
            # sudo has dropped what the login had, and /etc/profile would drop the PATH.
            is_login = self.user_on(host) == self.machines[host.name].login
            lines += [_PROFILE, *([_OWN_PROFILE] if is_login else [])]
        variables = self.cluster.spec.variables | host.group.spec.variables
        lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        if environment:
            source = f". {self.cluster.prefix}/activate/{environment}"
            # Where hpcdeploy installed Lmod, the module is what users get, so the module is what is
            # tested.
            has_module = host.manages("base") and host.manages("environments")
            lines.append(f"{f'module load {environment}' if has_module else source} || exit")
        return Run(
            shlex.join(["exec", "bash", "-c", "\n".join([*lines, "set -e", script])]),
            seconds,
            self.user_on(host),
        )

    @cached_property
    def submit_host(self) -> Host | None:
        candidates = (*self._gateways, *self.hosts) if self.cluster.partitions else ()
        return next((host for host in candidates if host.name in self.machines), None)

    @property
    def scheduler(self) -> Scheduler:
        return SCHEDULERS[self.cluster.scheduler]

    def ask_scheduler(self) -> Output | Unknown:
        if not self.submit_host:
            return Unknown("no host is reachable")
        deadline = time.monotonic() + _EPILOG_SECONDS
        while True:
            answer = self.ask({self.submit_host.name: self.scheduler.nodes})[self.submit_host.name]
            # A node that is still clearing up after the last test job is about to be idle.
            if isinstance(nodes := self.read_nodes(answer), str):
                return answer
            ending = {name for name, node in nodes.items() if node.state == "completing"}
            if self._selected.isdisjoint(ending - self._stuck) or time.monotonic() > deadline:
                self._stuck |= ending
                return answer
            time.sleep(0.5)

    def nodes(self) -> dict[str, Node] | str:
        """As the scheduler sees them now, or why it cannot say."""
        return self.read_nodes(self.ask_scheduler())

    def read_nodes(self, answer: Output | Unknown) -> dict[str, Node] | str:
        if isinstance(answer, Unknown) or answer.code:
            return reason(answer)
        try:
            return self.scheduler.read_nodes(answer.out)
        except SchedulerError as error:
            return str(error)


def answer_in(asked: Round, host: str, question: Question[A]) -> A | Unknown:
    try:
        return (
            asked.answers[host][question]
            if host in asked.answers
            else Unknown(asked.unreachable[host])
        )
    except Unknown as error:
        return error


def reason(answer: Output | Unknown) -> str:
    return str(answer).rstrip(".") if isinstance(answer, Unknown) else answer.gist()


def text_of(answer: Output | Unknown) -> str:
    """What a command printed, or nothing if it failed."""
    return "" if isinstance(answer, Unknown) or answer.code else answer.out
