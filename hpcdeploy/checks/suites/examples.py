"""Each recipe's example workloads train on idle hosts, and reach the goals that they set
themselves.
"""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from hpcdeploy.agent.health.result import Result, failed, passed, skipped
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.checks.engine.launch import Launched, Launcher, random_port
from hpcdeploy.checks.engine.pythons import ENVIRONMENT_PYTHON
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.search import Team
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.engine.verdicts import grouped
from hpcdeploy.envs import smoke
from hpcdeploy.envs.examples import examples
from hpcdeploy.envs.request import request
from hpcdeploy.spec.cluster import Host

_CHECK = "env.examples"


@dataclass
class Runs:
    # By the example's name.
    jobs: dict[str, Launched]
    taken: dict[str, str]


@check(
    "env.examples",
    "The recipes' [example workloads](jobs.md#examples) train on idle hosts, and reach their goals",
    needs=Needs.LOAD,
    harm=Harm.UNSURE,
    level="full",
)
def workloads(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    for name in sorted(cluster.spec.environments):
        hosts = [
            host for host in survey.among(cluster.environment_hosts(name)) if host.has("compute")
        ]
        if hosts and (programs := examples(cluster, name)):
            runs = survey.evidence.keep(
                f"{_CHECK} {name}", Runs, partial(_gather, survey, name, hosts, programs)
            )
            yield from (judge(name, example, job) for example, job in runs.jobs.items())
            yield from skipped(runs.taken if len(runs.jobs) < len(programs) else {})


def _gather(survey: Survey, name: str, hosts: list[Host], programs: list[Path]) -> Runs:
    launcher = Launcher(survey, hosts)
    jobs = {}
    for_cuda = bool(request(survey.cluster, name).targets[0].cuda_families)
    on_gpu = f"{ENVIRONMENT_PYTHON} -c {shlex.quote(smoke.programs(survey.cluster, name)[-1])} cuda"

    @cache
    def blind(team: Team) -> list[Launched]:
        """A framework whose job sees no GPU trains on the CPU without a word.

        The recipe's smoke test fails instead.
        """
        return [job for job in launcher.run([team], on_gpu, name) if job.failure()]

    for path in programs:
        free = (host for host in hosts if host.name not in launcher.taken)
        pools = grouped(free, lambda host: (launcher.partition(host), host.group.spec.gpu_count))
        if not (
            pool := max(
                pools, key=lambda own: (bool(own[0].group.spec.gpus), len(own)), default=None
            )
        ):
            break
        source = path.read_text("utf-8")
        together = "WORLD_SIZE" in source or "TF_CONFIG" in source
        team = pool[: 2 if together else 1]
        gpus = team[0].group.spec.gpu_count if for_cuda else 0
        ranks = (gpus or 2) if together else 1
        command = (
            f"env TF_CONFIG={_tf_config(team, ranks)} {ENVIRONMENT_PYTHON} -c {shlex.quote(source)}"
        )
        variables = {"LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
        names = tuple(host.name for host in team)
        blinded = blind(names) if gpus else []
        for job in blinded or launcher.run([names], command, name, ranks, variables):
            jobs[path.name] = job
    return Runs(jobs, launcher.taken)


def _tf_config(team: list[Host], ranks: int) -> str:
    """For the shell of each rank."""
    port = random_port()
    workers = [f"{host.name}:{port + local}" for host in team for local in range(ranks)]
    config = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": None}})
    before, _, after = config.rpartition("null")
    return f'{shlex.quote(before)}"$RANK"{shlex.quote(after)}'


def judge(environment: str, example: str, job: Launched) -> Result:
    if failure := job.failure():
        remedy = (
            f"Run it with `hpcdeploy submit --env {environment}`, from examples/ under the prefix, "
            "and read its log."
        )
        # It runs on two hosts at most, so the cause may well be the environment.
        return failed(
            f"{environment}: {example}: {failure}.", hosts=job.hosts, remedy=remedy, pinned=False
        )
    ranks = f"{len(job.ranks)} rank{'s' if len(job.ranks) > 1 else ''}"
    return passed(f"{environment}: {example} reaches its goal on {ranks}.", hosts=job.hosts)
