"""An ordinary user's job starts a container on each node."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from hpcdeploy.agent.health.result import Result, failed, folded, passed, skipped
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.checks.suites.nodes import closed_partitions, queued
from hpcdeploy.checks.suites.scheduler import idle_hosts
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.schedulers.slurm.pyxis import TEST_IMAGE

_REPORT = '[ -e /is-the-test-image ] && echo "contained $SLURMD_NODENAME $MASTER_ADDR"'
_TASK = shlex.join([f"--container-image={TEST_IMAGE}", "/bin/sh", "-c", _REPORT])


@dataclass
class Containers:
    user: str = ""
    # For each node where one started: the address that PyTorch's hook gave it.
    started: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def _start(survey: Survey) -> Containers:
    nodes = survey.nodes()
    submit = survey.submit_host
    if isinstance(nodes, str) or not submit:
        return Containers()
    found = Containers(survey.user_on(submit))

    def run(partition: str, batches: list[list[str]]) -> None:
        runs = [survey.as_user(submit, f"{slurm.srun(partition, b)} {_TASK}", 90) for b in batches]
        answers = survey.ask_many({submit.name: runs})[submit.name]
        for batch, answer in zip(batches, answers, strict=True):
            found.started |= dict(re.findall(r"(?m)^contained (\S+) (\S*)$", text_of(answer)))
            is_lost = len(batch) == 1 and batch[0] not in found.started
            if is_lost and not slurm.never_started(reason(answer)):
                found.failed[batch[0]] = reason(answer)

    seen = set(survey.unfit)
    closed = closed_partitions(survey)
    for partition in (name for name in survey.cluster.partitions if name not in closed):
        if idle := [host for host in idle_hosts(survey, nodes, partition) if host not in seen]:
            seen.update(idle)
            run(partition, [idle])
            if len(idle) > 1:
                # One bad node fails the whole job. A job for each then tells which.
                run(partition, [[host] for host in idle if host not in found.started])
    return found


@check(
    "scheduler.container",
    "With `containers: pyxis`, a user's job starts a container on each idle node",
    needs=Needs.CLUSTER,
    harm=Harm.UNSURE,
)
def container(survey: Survey) -> Iterator[Result]:
    if not conf.has_pyxis(survey.cluster) or not (hosts := queued(survey)):
        return
    found = survey.evidence.keep("scheduler.container", Containers, partial(_start, survey))
    results = judge(found)
    yield from folded(results)
    yield from skipped({h.name: "no test job ran there" for h in hosts if h.name not in results})


def judge(found: Containers) -> dict[str, Result]:
    results = {
        host: passed(f"A job of {found.user} started a container.")
        if address
        else failed("A container has no MASTER_ADDR.", remedy="Run `apply`, for Enroot's hooks.")
        for host, address in found.started.items()
    }
    remedy = f"As {found.user}, run `srun --container-image={TEST_IMAGE} /bin/sh -c :` there."
    for host, why in found.failed.items():
        results[host] = failed(f"A container did not start: {why}.", remedy=remedy)
    return results
