"""The scheduler has its nodes as they really are, and runs an ordinary user's job in every
partition.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from hpcdeploy.agent.health.result import Result, folded, skipped
from hpcdeploy.agent.health.smi import State
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.agent.schedulers.interface import Node, Scheduler
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.checks.suites import batch_jobs, rdma
from hpcdeploy.checks.suites.gpu_state import STATE, states
from hpcdeploy.checks.suites.rdma import PORTS
from hpcdeploy.spec.cluster import Host

# Limits are read inside the job. Those of an SSH login say nothing about them.
_REPORT = """sh -c 'echo "ran ${SLURMD_NODENAME:-$NODE} $(id -un) $(ulimit -l) $(stat -f -c "%a %S" /dev/shm)"'"""
_SHM_MIB = 1024


def _nodes(survey: Survey) -> dict[str, Node] | str:
    return survey.read_nodes(
        survey.evidence.answers("scheduler.nodes", Output, lambda: {"": survey.ask_scheduler()})[""]
    )


def _queued(survey: Survey) -> list[Host]:
    cluster = survey.cluster
    members = {host for name in cluster.partitions for host in cluster.partition_hosts(name)}
    return [host for host in survey.hosts if host in members]


@check("scheduler.nodes")
def nodes(survey: Survey) -> Iterator[Result]:
    if survey.cluster.scheduler == "none":
        return
    scheduler = survey.scheduler
    if isinstance(found := _nodes(survey), str):
        controllers = tuple(host.name for host in survey.cluster.with_role("controller"))
        remedy = f"Look at {scheduler.server_log} on the controller."
        yield Result(
            "scheduler.nodes",
            "fail",
            controllers,
            f"{scheduler.title} does not answer: {found}.",
            remedy=remedy,
            pinned=False,
        )
        return
    yield from folded(
        {host.name: judge_node(found.get(host.name), scheduler) for host in _queued(survey)}
    )


def judge_node(node: Node | None, scheduler: Scheduler) -> Result:
    if not node:
        message = f"{scheduler.title} has no such node in any partition."
        return Result("scheduler.nodes", "fail", (), message, remedy="Run `apply`.")
    if node.healthy:
        return Result("scheduler.nodes", "pass", (), "In service.")
    message = (
        f"{scheduler.title} has it as {node.state}{f': {node.reason}' if node.reason else ''}."
    )
    if node.state.rstrip("$") in ("drained", "draining", "maint"):
        remedy = f"When it is mended, run `{scheduler.resume_by_hand}`."
        return Result("scheduler.nodes", "warn", (), message, node.state, remedy=remedy)
    return Result(
        "scheduler.nodes",
        "fail",
        (),
        message,
        node.state,
        remedy=f"Look at {scheduler.node_log} there.",
    )


@check("scheduler.resources", facts=[STATE])
def resources(survey: Survey) -> Iterator[Result]:
    # Only Slurm takes a node out of service that has less than it expects.
    if survey.cluster.scheduler != "slurm" or not (hosts := _queued(survey)):
        return
    if isinstance(found := _nodes(survey), str):
        yield from skipped(
            "scheduler.resources", {host.name: "Slurm does not answer" for host in hosts}
        )
        return
    gpus = states(survey)
    yield from folded(
        {
            h.name: judge_resources(found[h.name], survey.machines[h.name], gpus.get(h))
            for h in hosts
            if h.name in found
        }
    )


def judge_resources(node: Node, machine: Machine, gpus: State | str | None) -> Result:
    def finding(what: str, found: int, configured: int, unit: str) -> Result:
        message = f"Slurm expects {configured} {what}, and the host has {found}."
        remedy = (
            "Make the node's definition match. Slurm takes a node that has less out of service."
        )
        return Result(
            "scheduler.resources",
            "fail" if found < configured else "warn",
            (),
            message,
            found,
            configured,
            unit,
            remedy,
        )

    mib = machine.memory // 2**20
    devices = (
        sum(1 if gpu.mig is None else gpu.mig for gpu in gpus.gpus)
        if isinstance(gpus, State)
        else node.gpus
    )
    if machine.cpus < node.cpus:
        return finding("CPUs", machine.cpus, node.cpus, "CPUs")
    if devices < node.gpus:
        return finding("GPUs or MIG instances", devices, node.gpus, "GPUs")
    # What the kernel leaves differs a little from boot to boot.
    if mib * 0.995 < node.mib:
        return finding(
            "MiB of memory, which leaves no margin" if mib >= node.mib else "MiB of memory",
            mib,
            node.mib,
            "MiB",
        )
    if devices > node.gpus:
        return finding("GPUs or MIG instances", devices, node.gpus, "GPUs")
    return Result("scheduler.resources", "pass", (), "The host has what Slurm expects of it.")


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
    found, submit = survey.nodes(), survey.submit_host
    if isinstance(found, str) or not submit:
        return Jobs(
            "",
            {},
            {},
            dict.fromkeys(
                members, f"{survey.scheduler.title} does not answer, so no job ran in {partition}"
            ),
        )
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
    if survey.cluster.scheduler != "slurm":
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


@check("scheduler.job")
def job(survey: Survey) -> Iterator[Result]:
    for partition, jobs in _jobs(survey).items():
        results = judge_jobs(partition, jobs, survey.scheduler)
        survey.unfit |= {
            host: "no job starts there"
            for host, result in results.items()
            if result.status == "fail"
        }
        yield from folded(results)
        yield from skipped("scheduler.job", jobs.taken)


def judge_jobs(partition: str, jobs: Jobs, scheduler: Scheduler) -> dict[str, Result]:
    user = jobs.user
    failed = jobs.failed | {
        host: f"it ran as {inside.user}" for host, inside in jobs.ran.items() if inside.user != user
    }
    remedy = f"Look at {scheduler.node_log} there, and check that {user} may use the partition."
    results = dict.fromkeys(
        jobs.ran, Result("scheduler.job", "pass", (), f"A job of {user} ran in {partition}.")
    )
    for host, why in failed.items():
        message = f"A job of {user} failed in {partition}: {why}."
        # A job that never got its node says nothing about the node.
        results[host] = Result(
            "scheduler.job", "fail", (), message, remedy=remedy, pinned=not slurm.never_started(why)
        )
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
        check_id, {host.name: "no test job ran there" for host in hosts if host.name not in seen}
    )
    return {host.name: seen[host.name] for host in hosts if host.name in seen}, others


@check("scheduler.shm")
def shm(survey: Survey) -> Iterator[Result]:
    seen, others = _inside(survey, "scheduler.shm", _queued(survey))
    yield from folded({host: judge_shm(inside) for host, inside in seen.items()})
    yield from others


def judge_shm(inside: Inside) -> Result:
    if inside.shm_mib >= _SHM_MIB:
        return Result("scheduler.shm", "pass", (), "A job has 1 GiB or more free in /dev/shm.")
    message = (
        f"A job has {inside.shm_mib} MiB free in /dev/shm, "
        "too little for NCCL and for data loaders."
    )
    return Result(
        "scheduler.shm",
        "warn",
        (),
        message,
        inside.shm_mib,
        _SHM_MIB,
        "MiB",
        "Enlarge it, or clear it.",
    )


@check("scheduler.memlock", facts=[PORTS])
def memlock(survey: Survey) -> Iterator[Result]:
    """Only RDMA needs it."""
    fabrics = {
        name for name, network in survey.cluster.spec.networks.items() if network.kind != "ethernet"
    }
    hosts = [
        host
        for host in _queued(survey)
        if fabrics & host.addresses.keys() or rdma.active_ports(survey, host)
    ]
    seen, others = _inside(survey, "scheduler.memlock", hosts)
    yield from folded(
        {host: judge_memlock(inside, survey.machines[host]) for host, inside in seen.items()}
    )
    yield from others


def judge_memlock(inside: Inside, machine: Machine) -> Result:
    if not inside.memlock.isdigit() or int(inside.memlock) * 1024 >= machine.memory / 2:
        return Result("scheduler.memlock", "pass", (), "A job may lock its memory.")
    message = f"A job may lock only {inside.memlock} KiB, so RDMA cannot register its memory."
    remedy = (
        "Give the node's daemon LimitMEMLOCK=infinity. "
        "Slurm also needs PropagateResourceLimitsExcept=MEMLOCK."
    )
    return Result(
        "scheduler.memlock", "fail", (), message, int(inside.memlock), "unlimited", "KiB", remedy
    )
