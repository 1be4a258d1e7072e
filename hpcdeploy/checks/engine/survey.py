"""The hosts under test, and the means to question them."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from hpcdeploy.agent.health.node_check import (
    AnswerLost,
    NodeCheck,
    NotRecorded,
    Subject,
    for_want_of_an_answer,
)
from hpcdeploy.agent.health.result import Result, folded, folded_pairs, unanswered
from hpcdeploy.agent.health.verdict import Verdict, verdicts_of
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import Describe, Machine
from hpcdeploy.agent.schedulers.interface import Node, Scheduler, SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.base.problems import BadInput
from hpcdeploy.checks.engine.charts import Curves, Matrix
from hpcdeploy.checks.engine.registry import all_checks
from hpcdeploy.checks.store.evidence import Evidence, StoredEvidence
from hpcdeploy.components.health import expected_of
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
        node_checks: Iterable[NodeCheck] = (),
        seconds: float = TIME_LIMIT,
    ) -> None:
        self.cluster = cluster
        self.seconds = seconds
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
        self._nodes = {host.name: self._subject(host) for host in selected}
        self._facts: dict[str, dict[str, Any]] = {}
        self._node_answers: dict[str, dict[str, Output | Unknown]] = {}
        self._first = self._first_round(selected, set(facts), list(node_checks))
        described = self.evidence.answers(
            "host",
            Machine,
            dict.fromkeys(host.name for host in (*selected, *self._gateways)),
            lambda names: {name: answer_in(self._first, name, Describe()) for name in names},
        )
        self.machines = {
            name: answer for name, answer in described.items() if not isinstance(answer, Unknown)
        }
        self.unreachable = {
            name: str(answer)
            for name, answer in described.items()
            if isinstance(answer, Unknown) and name in self._selected
        }
        # Those of which saved evidence has nothing.
        self.unrecorded = [host.name for host in selected if host.name not in described]
        self.hosts = [host for host in selected if host.name in self.machines]

    def _subject(self, host: Host) -> Subject:
        had = self.evidence.record.had.get(host.name, {})
        return Subject(expected_of(self.cluster, host), partial(self._node_answer, host.name), had)

    def _first_round(
        self, selected: Sequence[Host], facts: Iterable[Fact[Any]], checks: Sequence[NodeCheck]
    ) -> Round:
        self._asked_first: dict[str, dict[Question[Any], None]] = {}
        if self.evidence.saved_in:
            return Round({}, {})
        self._asked_first = {host.name: {Describe(): None} for host in (*selected, *self._gateways)}
        for host in selected:
            expected = self.node(host).expected
            own = [fact.question for fact in facts if fact.wanted_of(host)]
            own += [question for check in checks for question in check.asks(expected).values()]
            self._asked_first[host.name] |= dict.fromkeys(own)
        return ask(self.cluster, {name: list(own) for name, own in self._asked_first.items()})

    def node(self, host: Host) -> Subject:
        """The host as the node checks see it."""
        return self._nodes[host.name]

    @cached_property
    def _node_questions(self) -> dict[str, dict[str, Run]]:
        """By the question's name, and the host's."""
        questions: dict[str, dict[str, Run]] = {}
        checks = [check.on_node for check in all_checks().values() if check.on_node]
        for host in self.hosts:
            for check in checks:
                for name, question in check.asks(self.node(host).expected).items():
                    questions.setdefault(name, {})[host.name] = question
        return questions

    def _answers_to(self, name: str) -> dict[str, Output | Unknown]:
        if name not in self._node_answers:
            self._node_answers[name] = self._answers(name, self._node_questions[name])
        return self._node_answers[name]

    def _node_answer(self, host: str, name: str) -> Output | Unknown:
        if host not in (answers := self._answers_to(name)):
            raise AnswerLost(name)
        return answers[host]

    def judge_nodes(self, check: NodeCheck) -> Iterator[Result]:
        # Damaged evidence is refused here, and not taken for a check that broke.
        for name in {name for host in self.hosts for name in check.asks(self.node(host).expected)}:
            with contextlib.suppress(NotRecorded):
                self._answers_to(name)
        found = [(h.name, result) for h in self.hosts for result in check.findings(self.node(h))]
        self.unfit |= {name: node.unfit for name, node in self._nodes.items() if node.unfit}
        return folded_pairs(found)

    def verdicts(self, results: Iterable[Result], host: str) -> dict[str, Verdict]:
        return verdicts_of(results, host, self._nodes[host].to_remember())

    def among(self, hosts: Iterable[Host]) -> list[Host]:
        """Those that are under test and reachable."""
        return [
            host for host in hosts if host.name in self._selected and host.name in self.machines
        ]

    def minimum(self, check: str) -> float | None:
        """The file's `min` for a check, in the check's unit."""
        overrides = self.cluster.spec.checks
        override = overrides.get(check) or overrides.get(all_checks()[check].part_of or "")
        if not override or not override.min:
            return None
        unit = all_checks()[check].unit or ""
        return (
            values.bandwidth(override.min) / 1e9
            if unit == "GB/s"
            else float(override.min.removesuffix(unit))
        )

    def fact(self, fact: Fact[A]) -> dict[str, A | Unknown]:
        if fact.name not in self._facts:
            questions = {host.name: fact.question for host in self.hosts if fact.wanted_of(host)}
            self._facts[fact.name] = self.recorded(fact.name, questions)
        return self._facts[fact.name]

    def recorded(
        self,
        name: str,
        questions: Mapping[str, Question[A]],
        gather: Callable[[], dict[str, A | Unknown]] | None = None,
    ) -> dict[str, A | Unknown]:
        """Each host's answer to its question, kept as evidence under `name`."""
        answers = self._answers(name, questions, gather)
        if len(answers) < len(questions):
            raise AnswerLost(name)
        return answers

    def _answers(
        self,
        name: str,
        questions: Mapping[str, Question[A]],
        gather: Callable[[], dict[str, A | Unknown]] | None = None,
    ) -> dict[str, A | Unknown]:
        def recall_or_ask(hosts: list[str]) -> dict[str, A | Unknown]:
            if gather:
                return gather()
            if all(questions[host] in self._asked_first.get(host, ()) for host in hosts):
                return {host: answer_in(self._first, host, questions[host]) for host in hosts}
            return self.ask({host: questions[host] for host in hosts})

        if not questions:
            return {}
        kind = answer_type(next(iter(questions.values())))
        return self.evidence.answers(name, kind, questions, recall_or_ask)

    def judge_each(
        self, hosts: Iterable[Host], judge: Callable[[Host], Result | None]
    ) -> Iterator[Result]:
        """What goes wrong with one host hides no other's verdict."""
        results = {}
        for host in hosts:
            try:
                results[host.name] = judge(host)
            except BadInput:
                raise
            except Exception as error:
                results[host.name] = for_want_of_an_answer(error)
        return folded(results)

    def judge(
        self, answers: Mapping[str, A | Unknown], judge: Callable[[Host, A], Result | None]
    ) -> Iterator[Result]:
        """No answer is a failure."""

        def judge_answer(host: Host) -> Result | None:
            answer = answers[host.name]
            return unanswered(answer) if isinstance(answer, Unknown) else judge(host, answer)

        return self.judge_each((self.cluster.hosts[name] for name in answers), judge_answer)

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
        machine = self.machines[host.name]
        users = self.cluster.spec.users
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
