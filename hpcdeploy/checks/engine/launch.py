"""Runs a program on teams of idle hosts, as an ordinary user and within a time limit.

Under Slurm each team is one exclusive job. It then sees the limits that users' jobs see, and no job
can start beside it. Hosts that no job can reach, such as drained ones, are used over SSH.
"""

import json
import math
import random
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hpcdeploy.agent import loads
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.engine.idle import idle
from hpcdeploy.checks.engine.pythons import ENVIRONMENT_PYTHON, NO_TORCH, SYSTEM_PYTHON, Python
from hpcdeploy.checks.engine.search import Team
from hpcdeploy.checks.engine.survey import Survey, reason
from hpcdeploy.checks.engine.verdicts import grouped
from hpcdeploy.remote import packer
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host

# A team without a scheduler needs an ssh process for each host at the same time.
MAX_DIRECT_TEAM = 256
_NCCL_CAUSE = re.compile(r"NCCL WARN .*|Test (NCCL|CUDA) failure .*")


def program(name: str, *arguments: object, python: str = ENVIRONMENT_PYTHON) -> str:
    source = packer.source(f"{loads.__name__}.{name}")
    return f"{python} -c {shlex.join([source, *map(str, arguments)])}"


def random_port() -> int:
    """Likely to be free, since it lies below the ports that Linux hands out by itself."""
    return random.randrange(20000, 30000)


@dataclass
class Rank:
    host: str
    out: list[str] = field(default_factory=list)
    err: list[str] = field(default_factory=list)
    # The exit status; or `frozen` or `late` at the time limit, or `ended` because another rank had
    # failed.
    end: str = ""


@dataclass
class Launched:
    hosts: Team
    ranks: list[Rank]
    # Why some host gave no account of its ranks.
    problem: str = ""

    def records(self) -> list[dict[str, Any]]:
        lines = (line for rank in self.ranks for line in rank.out)
        return [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]

    def failure(self) -> str:
        """What went wrong, by the sign that is likeliest to be the cause. Empty if nothing did."""
        if frozen := {rank.host for rank in self.ranks if rank.end == "frozen"}:
            return f"it hangs, and the rank on {fold(frozen)} is frozen"
        if crashed := next(
            (rank for rank in self.ranks if rank.end not in ("0", "", "late", "ended")), None
        ):
            said = [
                line for line in crashed.err if re.search("(?i)error|fail|not found", line)
            ] or crashed.err
            # PyTorch says only that NCCL failed. NCCL's first warning says why.
            ranks = sorted(self.ranks, key=lambda rank: rank is not crashed)
            own = (_NCCL_CAUSE.search(line) for rank in ranks for line in (*rank.out, *rank.err))
            said = [*said, *[found[0] for found in own if found][:1]]
            cause = said[-1].strip()[:300].rstrip(".") if said else f"exit status {crashed.end}"
            return f"the rank on {crashed.host} fails: {cause}"
        late = any(rank.end == "late" for rank in self.ranks)
        return self.problem or ("it hangs, or is too slow for the time limit" if late else "")


class Launcher:
    def __init__(self, survey: Survey, hosts: Iterable[Host]) -> None:
        self._survey = survey
        self._idle = idle(survey, hosts)
        # The hosts that are not to be loaded, with the reason. It grows when others' jobs arrive
        # between rounds.
        self.taken = self._idle.taken

    def partition(self, host: Host) -> str | None:
        return self._idle.free.get(host.name)

    def run(
        self,
        teams: Sequence[Team],
        command: str,
        environment: str | None = None,
        per_host: int = 1,
        variables: Mapping[str, str] | None = None,
        keep: str = r"^\{",
        srun_options: str = "",
        seconds: float | None = None,
    ) -> list[Launched]:
        """The teams are disjoint, and run at the same time.

        One that the scheduler will not start has no job.
        """
        survey = self._survey
        hosts = self._survey.cluster.hosts
        teams = [team for team in teams if self.taken.keys().isdisjoint(team)]
        seconds = seconds or survey.seconds
        questions: dict[str, Run] = {}
        for team in teams:
            master = "127.0.0.1" if len(team) == 1 else str(hosts[team[0]].ssh_address or team[0])
            meeting = {
                "MASTER_ADDR": master,
                "MASTER_PORT": str(random_port()),
                "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            }
            job = {"hosts": team, "per_host": per_host, "seconds": seconds, "keep": keep}
            job |= {"command": f"exec {command}", "variables": {**meeting, **(variables or {})}}
            partition = self._idle.free[team[0]]
            # srun runs on one of the team, which is sure to have the environment.
            for name in team[:1] if partition else team:
                script = program("ranks", json.dumps({**job, "here": name}), python=SYSTEM_PYTHON)
                if partition:
                    script = f"{self._srun(partition, team, seconds)} {srun_options} {script}"
                questions[name] = survey.as_user(hosts[name], script, seconds + 60, environment)
        together = max((len(team) for team in teams if not self._idle.free[team[0]]), default=1)
        answers = survey.ask(questions, together)
        jobs = [
            read_job(team, [answers[name] for name in team if name in answers]) for team in teams
        ]
        refused = [job for job in jobs if not job.ranks and slurm.never_started(job.problem)]
        self._set_aside(refused)
        return [job for job in jobs if job not in refused]

    def _srun(self, partition: str, team: Team, seconds: float) -> str:
        gpus = min(self._idle.gpus[name] for name in team)
        return (
            f"{slurm.srun_alone(partition, team, math.ceil(seconds / 60) + 1, gpus)} "
            "--cpu-bind=none"
        )

    def _set_aside(self, refused: list[Launched]) -> None:
        taken = idle(
            self._survey, (self._survey.cluster.hosts[n] for job in refused for n in job.hosts)
        ).taken
        for job in refused:
            busy = {name: taken[name] for name in job.hosts if name in taken}
            self.taken |= busy or dict.fromkeys(job.hosts, job.problem)


def read_job(team: Team, answers: Sequence[Output | Unknown]) -> Launched:
    ranks: dict[tuple[str, str], Rank] = {}
    printed = "".join(answer.out for answer in answers if not isinstance(answer, Unknown))
    for host, local, kind, text in re.findall(
        r"(?m)^hpcdeploy (\S+) (\d+) (out|err|end) (.*)$", printed
    ):
        rank = ranks.setdefault((host, local), Rank(host))
        if kind == "end":
            rank.end = text
        else:
            (rank.out if kind == "out" else rank.err).append(text)
    silent = set(team) - {rank.host for rank in ranks.values() if rank.end}
    failed = [answer for answer in answers if isinstance(answer, Unknown) or answer.code]
    problem = (
        "" if not silent else reason(failed[0]) if failed else f"nothing ran on {fold(silent)}"
    )
    return Launched(team, list(ranks.values()), problem)


@dataclass
class Solos:
    """One job on each host that could be loaded."""

    jobs: list[Launched]
    taken: dict[str, str]


def run_alone(
    survey: Survey,
    name: str,
    hosts: Sequence[Host],
    find: Callable[[Sequence[Host]], Mapping[str, Python]],
    load: str,
    *arguments: object,
) -> Solos:
    """Runs a load on each host with the Python that `find` gives, and keeps that as evidence."""

    def gather() -> Solos:
        pythons = find(hosts)
        able = [host for host in hosts if host.name in pythons]
        launcher = Launcher(survey, able)
        # Lab hosts share one machine's CPUs and memory, so they take turns.
        is_lab = survey.cluster.connection == "lab"
        jobs = []
        for batch in grouped(able, lambda host: host if is_lab else pythons[host.name]):
            python = pythons[batch[0].name]
            command = program(load, *arguments, python=python.command)
            jobs += launcher.run([(host.name,) for host in batch], command, python.environment)
        unable = {host.name: NO_TORCH for host in hosts if host.name not in pythons}
        return Solos(jobs, launcher.taken | unable)

    return survey.evidence.keep(name, Solos, gather) if hosts else Solos([], {})


HAS_PMIX = "srun --mpi=list 2>&1 | grep -q pmix"
