"""The burn-in: loads GPUs, CPUs, RAM and the fabric at once, in rounds.

Each round is evidence of its own, so a run that is stopped keeps the rounds that ended.
"""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.durations import clock
from hpcdeploy.checks.engine.launch import Launched, Launcher, Solos, program
from hpcdeploy.checks.engine.pythons import SYSTEM_PYTHON, Python, with_torch
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.engine.verdicts import grouped
from hpcdeploy.spec.cluster import Host

_LONGEST_ROUND = 300
_FEWEST_ROUNDS = 4
_SHARE_OF_FREE_MEMORY = 0.7


@dataclass
class Burn:
    rounds: list[Solos]
    seconds: float

    def jobs_of(self, host: str) -> list[Launched]:
        return [job for one in self.rounds for job in one.jobs if job.hosts == (host,)]

    @property
    def taken(self) -> dict[str, str]:
        return self.rounds[-1].taken if self.rounds else {}


class Burner:
    def __init__(self, survey: Survey, hosts: Sequence[Host], with_gpus: Sequence[Host]) -> None:
        self._survey = survey
        self._hosts = hosts
        self._with_gpus = with_gpus
        total = survey.evidence.record.burn_seconds
        self._count = max(math.ceil(total / _LONGEST_ROUND), _FEWEST_ROUNDS)
        self.round_seconds = total / self._count

    def run(self, traffic: "Traffic") -> Burn:
        survey = self._survey
        rounds = []
        for number in range(1, self._count + 1):
            if not survey.evidence.can_give(name := f"burn {number}") or not self._hosts:
                break
            left = round((self._count - number + 1) * self.round_seconds)
            survey.doing(f"Burn-in, round {number} of {self._count}, {clock(left)} left")
            try:
                rounds.append(survey.evidence.keep(name, Solos, partial(self._round, traffic)))
            except KeyboardInterrupt:
                survey.stopped = True
                break
            survey.checkpoint()
        return Burn(rounds, len(rounds) * self.round_seconds)

    @cached_property
    def _pythons(self) -> dict[str, Python]:
        return with_torch(self._survey, self._with_gpus, cuda=True)

    def _round(self, traffic: "Traffic") -> Solos:
        launcher = Launcher(self._survey, self._hosts)
        free = [host for host in self._hosts if host.name not in launcher.taken]
        alike = grouped(free, lambda h: (self._pythons.get(h.name), h.group.spec.gpu_count))
        pool = ThreadPoolExecutor(len(alike) + 1)
        try:
            flowing = pool.submit(self._survey.ask, traffic(free, int(self.round_seconds)), 2)
            running = [pool.submit(self._load, launcher, hosts) for hosts in alike]
            jobs = [job for future in running for job in future.result()]
            flowing.result()
        finally:
            pool.shutdown(wait=False)
        return Solos(jobs, launcher.taken)

    def _load(self, launcher: Launcher, hosts: Sequence[Host]) -> list[Launched]:
        """A rank for each GPU, and one more for the CPUs."""
        survey = self._survey
        seconds = self.round_seconds
        # Lab hosts share one machine's memory.
        sharers = 4 * len(self._hosts) if survey.cluster.connection == "lab" else 1
        command = program(
            "burn_host", seconds, _SHARE_OF_FREE_MEMORY / sharers, python=SYSTEM_PYTHON
        )
        gpus = 0
        if python := self._pythons.get(hosts[0].name):
            gpus = hosts[0].group.spec.gpu_count
            on_gpu = program("burn_gpu", "cuda", seconds, python=python.command)
            choice = f'if [ "$LOCAL_RANK" -lt {gpus} ]; then exec {on_gpu}; fi; exec {command}'
            command = shlex.join(["sh", "-c", choice])
        teams = [(host.name,) for host in hosts]
        environment = python.environment if python else None
        return launcher.run(teams, command, environment, gpus + 1, seconds=seconds + survey.seconds)


# Gives each of these hosts what keeps its rails busy for so many seconds.
Traffic = Callable[[Sequence[Host], int], Mapping[str, Run]]
