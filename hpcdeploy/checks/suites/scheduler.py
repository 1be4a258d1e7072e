"""The scheduler runs an ordinary user's job in every partition."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from hpcdeploy.agent.health.result import Result, failed, folded, passed, skipped, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.agent.schedulers.interface import Node, Scheduler
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.checks.suites import batch_jobs, rdma
from hpcdeploy.checks.suites.nodes import closed_partitions, queued
from hpcdeploy.checks.suites.rdma import PORTS
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.lab import in_containers

# Limits are read inside the job. Those of an SSH login say nothing about them.
_REPORT = """sh -c 'echo "ran ${SLURMD_NODENAME:-$NODE} $(id -un) $(ulimit -l) $(stat -f -c "%a %S" /dev/shm)"'"""
_SHM_MIB = 1024


def idle_hosts(survey: Survey, found: Mapping[str, Node], partition: str) -> list[str]:
    hosts = survey.among(survey.cluster.partition_hosts(partition))
    return [host.name for host in hosts if (node := found.get(host.name)) and node.idle]


@dataclass(frozen=True)
class Inside:
    """What a job saw on its node."""

    user: str
    # In KiB, or `unlimited`.
    memlock: str
    shm_mib: int


@dataclass
class Jobs:
    user: str
    ran: dict[str, Inside]
    failed: dict[str, str]
    taken: dict[str, str]


def _jobs(survey: Survey) -> dict[str, Jobs]:
    return {
        partition: survey.evidence.keep(
            f"scheduler.job {partition}", Jobs, partial(_run_jobs, survey, partition)
        )
        for partition in survey.cluster.partitions
        if survey.among(survey.cluster.partition_hosts(partition))
    }


def _run_jobs(survey: Survey, partition: str) -> Jobs:
    members = [host.name for host in survey.among(survey.cluster.partition_hosts(partition))]
    found = survey.nodes()
    submit = survey.submit_host
    if isinstance(found, str) or not submit:
        return Jobs(
            "",
            {},
            {},
            dict.fromkeys(
                members, f"{survey.scheduler.title} does not answer, so no job ran in {partition}"
            ),
        )
    if state := closed_partitions(survey).get(partition):
        return Jobs("", {}, {}, dict.fromkeys(members, f"{partition} is {state}"))
    jobs = Jobs(
        survey.user_on(submit),
        {},
        {},
        {host: survey.unfit[host] for host in members if host in survey.unfit},
    )
    free = dict.fromkeys(idle_hosts(survey, found, partition))
    idle = [host for host in free if host not in jobs.taken]
    jobs.taken = {
        host: f"it is not idle in {partition}" for host in members if host not in free
    } | jobs.taken
    if not survey.scheduler.starts_ranks:
        said, jobs.failed = batch_jobs.run_everywhere(survey, submit, partition, idle, _REPORT)
        jobs.ran = read_inside("".join(said.values()))
        return jobs

    def run(batches: list[list[str]]) -> None:
        runs = [
            survey.as_user(submit, f"{slurm.srun(partition, batch)} {_REPORT}", 60)
            for batch in batches
        ]
        for batch, answer in zip(
            batches, survey.ask_many({submit.name: runs})[submit.name], strict=True
        ):
            jobs.ran |= read_inside(text_of(answer))
            if len(batch) == 1:
                jobs.failed[batch[0]] = reason(answer)
        jobs.failed = {host: why for host, why in jobs.failed.items() if host not in jobs.ran}

    if idle:
        run([idle])
    if len(idle) > 1 and not jobs.ran.keys() >= set(idle):
        # One bad node fails the whole job. A job for each then tells which.
        run([[host] for host in idle])
        # The job that waits for a dead node holds up those behind it in the queue, unless backfill
        # comes in time.
        if held_up := _still_free(
            survey, [host for host, why in jobs.failed.items() if slurm.never_started(why)]
        ):
            run([[host] for host in held_up])
    return jobs


def _still_free(survey: Survey, hosts: list[str]) -> list[str]:
    if not hosts or isinstance(found := survey.nodes(), str):
        return []
    # A node stays `planned` for a job that has given up until backfill next runs.
    return [host for host in hosts if host in found and found[host].state in ("idle", "planned")]


def read_inside(output: str) -> dict[str, Inside]:
    rows = re.findall(r"(?m)^ran (\S+) (\S+) (\S+) ?(\d*) ?(\d*)$", output)
    return {
        host: Inside(user, limit, int(free or 0) * int(size or 0) // 2**20)
        for host, user, limit, free, size in rows
    }


@check(
    "scheduler.job",
    "A job runs on every idle node of each partition",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def job(survey: Survey) -> Iterator[Result]:
    for partition, jobs in _jobs(survey).items():
        results = judge_jobs(partition, jobs, survey.scheduler)
        survey.unfit |= {
            host: "no job starts there"
            for host, result in results.items()
            if result.status == "fail"
        }
        yield from folded(results)
        yield from skipped(jobs.taken)


def judge_jobs(partition: str, jobs: Jobs, scheduler: Scheduler) -> dict[str, Result]:
    user = jobs.user
    causes = jobs.failed | {
        host: f"it ran as {inside.user}" for host, inside in jobs.ran.items() if inside.user != user
    }
    remedy = f"Look at {scheduler.node_log} there, and check that {user} may use the partition."
    results = dict.fromkeys(jobs.ran, passed(f"A job of {user} ran in {partition}."))
    for host, why in causes.items():
        message = f"A job of {user} failed in {partition}: {why}."
        # A job that never got its node says nothing about the node.
        results[host] = failed(message, remedy=remedy, pinned=not slurm.never_started(why))
    return results


def _inside(
    survey: Survey, check_id: str, hosts: list[Host]
) -> tuple[dict[str, Inside], Iterator[Result]]:
    seen = (
        {host: inside for jobs in _jobs(survey).values() for host, inside in jobs.ran.items()}
        if hosts
        else {}
    )
    others = skipped(
        {host.name: "no test job ran there" for host in hosts if host.name not in seen}
    )
    return {host.name: seen[host.name] for host in hosts if host.name in seen}, others


@check(
    "scheduler.shm",
    "Inside that job, /dev/shm has 1 GiB free. A warning",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def shm(survey: Survey) -> Iterator[Result]:
    seen, others = _inside(survey, "scheduler.shm", queued(survey))
    yield from folded({host: judge_shm(inside) for host, inside in seen.items()})
    yield from others


def judge_shm(inside: Inside) -> Result:
    if inside.shm_mib >= _SHM_MIB:
        return passed("A job has 1 GiB or more free in /dev/shm.")
    message = (
        f"A job has {inside.shm_mib} MiB free in /dev/shm, "
        "too little for NCCL and for data loaders."
    )
    return warned(
        message,
        measured=inside.shm_mib,
        expected=_SHM_MIB,
        unit="MiB",
        remedy="Enlarge it, or clear it.",
    )


@check(
    "scheduler.memlock",
    "Inside that job, on a host with RDMA, half the memory may be locked",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
    facts=[PORTS],
)
def memlock(survey: Survey) -> Iterator[Result]:
    """Only RDMA needs it. A lab's simulated fabric moves no data."""
    if in_containers(survey.cluster):
        return
    fabrics = {
        name for name, network in survey.cluster.spec.networks.items() if network.kind != "ethernet"
    }
    hosts = [
        host
        for host in queued(survey)
        if fabrics & host.addresses.keys() or rdma.rails_of(survey, host)
    ]
    seen, others = _inside(survey, "scheduler.memlock", hosts)
    yield from folded(
        {host: judge_memlock(inside, survey.machines[host]) for host, inside in seen.items()}
    )
    yield from others


def judge_memlock(inside: Inside, machine: Machine) -> Result:
    if not inside.memlock.isdigit() or int(inside.memlock) * 1024 >= machine.memory / 2:
        return passed("A job may lock its memory.")
    message = f"A job may lock only {inside.memlock} KiB, so RDMA cannot register its memory."
    remedy = (
        "Give the node's daemon LimitMEMLOCK=infinity. "
        "Slurm also needs PropagateResourceLimitsExcept=MEMLOCK."
    )
    return failed(
        message, measured=int(inside.memlock), expected="unlimited", unit="KiB", remedy=remedy
    )
