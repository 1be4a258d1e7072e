"""The hosts under test, and the means to question them."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from hpcdeploy.checks.result import Result, folded
from hpcdeploy.probe.command import Output, Run
from hpcdeploy.probe.question import Question
from hpcdeploy.probe.system import Describe, Machine
from hpcdeploy.remote.ask import Round, Unknown, ask
from hpcdeploy.schedulers import slurm
from hpcdeploy.spec.cluster import Cluster, Host

A = TypeVar("A")


class Survey:
    def __init__(self, cluster: Cluster, selected: Sequence[Host], user: str | None = None) -> None:
        self.cluster, self._user = cluster, user
        self._selected = {host.name for host in selected}
        # Jobs are submitted from a login host or the controller, whether or not that is under test.
        self._gateways = [*cluster.with_role("login"), *cluster.with_role("controller")] if cluster.partitions else []
        first = ask(cluster, {host.name: [Describe()] for host in (*selected, *self._gateways)})
        self.unreachable = {name: why for name, why in first.unreachable.items() if name in self._selected}
        self.machines: dict[str, Machine] = {}
        for name in first.answers:
            if isinstance(machine := _answer(first, name, Describe()), Unknown):
                self.unreachable[name] = str(machine)
            else:
                self.machines[name] = machine
        self.hosts = [host for host in selected if host.name in self.machines]

    def among(self, hosts: Iterable[Host]) -> list[Host]:
        """Those that are under test and reachable."""
        return [host for host in hosts if host.name in self._selected and host.name in self.machines]

    def ask(self, questions: Mapping[str, Question[A]]) -> dict[str, A | Unknown]:
        asked = ask(self.cluster, {host: [question] for host, question in questions.items()})
        return {host: _answer(asked, host, question) for host, question in questions.items()}

    def ask_many(self, questions: Mapping[str, Sequence[Question[A]]]) -> dict[str, list[A | Unknown]]:
        asked = ask(self.cluster, questions)
        return {host: [_answer(asked, host, question) for question in own] for host, own in questions.items()}

    def judge(
        self, check: str, questions: Mapping[str, Question[A]], judge: Callable[[Host, A], Result]
    ) -> Iterator[Result]:
        """Ask each host one question and judge each answer. No answer is a failure."""
        return folded(
            {
                host: unanswered(check, answer)
                if isinstance(answer, Unknown)
                else judge(self.cluster.hosts[host], answer)
                for host, answer in self.ask(questions).items()
            }
        )

    def user_on(self, host: Host) -> str:
        """An ordinary user: the one asked for, the first declared, or the login."""
        machine, users = self.machines[host.name], self.cluster.spec.users
        if self._user:
            return self._user
        if not self.cluster.spec.become:
            return machine.user
        login = "nobody" if machine.login == "root" else machine.login
        return min(users, key=lambda name: users[name].uid) if users else login

    def as_user(self, host: Host, script: str, seconds: float, environment: str | None = None) -> Run:
        """Runs `script` as a user would: with the cluster's variables, and the environment loaded."""
        lines = [f"export {name}={shlex.quote(value)}" for name, value in self.cluster.spec.variables.items()]
        if self.cluster.spec.become:
            lines.append(". /etc/profile >/dev/null 2>&1")
        if environment:
            source = f". {self.cluster.prefix}/activate/{environment}"
            # Where hpcdeploy installed Lmod, the module is what users get, so the module is what is tested.
            has_module = host.manages("base") and host.manages("environments")
            lines.append(f"{f'module load {environment}' if has_module else source} || exit")
        return Run(
            shlex.join(["exec", "bash", "-c", "\n".join([*lines, "set -e", script])]), seconds, self.user_on(host)
        )

    @cached_property
    def submit_host(self) -> Host | None:
        candidates = (*self._gateways, *self.hosts) if self.cluster.partitions else ()
        return next((host for host in candidates if host.name in self.machines), None)

    def slurm_nodes(self) -> dict[str, slurm.Node] | str:
        """The nodes as Slurm sees them now, or why it cannot say."""
        if not self.submit_host:
            return "no host is reachable"
        answer = self.ask({self.submit_host.name: slurm.NODES})[self.submit_host.name]
        return reason(answer) if isinstance(answer, Unknown) or answer.code else slurm.read_nodes(answer.out)

    def busy(self) -> frozenset[str]:
        """The hosts that run other people's jobs."""
        if self.cluster.scheduler != "slurm" or not self.submit_host:
            return frozenset()
        answer = self.ask({self.submit_host.name: slurm.BUSY})[self.submit_host.name]
        return frozenset() if isinstance(answer, Unknown) else slurm.read_busy(answer.out)


def _answer(asked: Round, host: str, question: Question[A]) -> A | Unknown:
    try:
        return asked.answers[host][question] if host in asked.answers else Unknown(asked.unreachable[host])
    except Unknown as error:
        return error


def reason(answer: Output | Unknown) -> str:
    return str(answer).rstrip(".") if isinstance(answer, Unknown) else answer.gist()


def unanswered(check: str, error: Unknown) -> Result:
    remedy = "Look for a hung mount or process." if "no answer" in str(error) else "Mend that, and check again."
    return Result(check, "fail", (), f"The test did not run to its end: {error}.", remedy=remedy)
