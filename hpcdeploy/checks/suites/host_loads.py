"""The speed of a compute host's RAM, and whether its cores work together."""

from collections.abc import Iterator
from functools import partial

from hpcdeploy.agent.health.result import Result, folded, passed, skipped, unanswered, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.checks.engine.launch import (
    Launched,
    run_alone,
)
from hpcdeploy.checks.engine.pythons import of_the_system, with_torch
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.engine.verdicts import Reading, hardware, judge_readings, short
from hpcdeploy.spec.cluster import Host

_MEMORY_SHARE = 0.7
# With fewer cores, a speed-up cannot be told from noise.
_CORES_TO_SCALE = 4


def _compute_hosts(survey: Survey) -> list[Host]:
    return [host for host in survey.hosts if host.has("compute")]


@check(
    "host.memory.bandwidth",
    "Copying on all CPUs gives 70% of the siblings' median, at the best of three tries. A warning",
    needs=Needs.SIBLINGS | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    level="full",
    unit="GB/s",
)
def memory_bandwidth(survey: Survey) -> Iterator[Result]:
    check_id = "host.memory.bandwidth"
    hosts = _compute_hosts(survey)
    remedy = "Look for a missing or slow DIMM with `dmidecode -t 17`."
    solos = run_alone(survey, check_id, hosts, of_the_system, "memory")
    rates = {job.hosts[0]: job.records()[0]["rate"] for job in solos.jobs if not job.failure()}

    def findings() -> list[Result]:
        floor = survey.minimum(check_id)
        by_name = survey.cluster.hosts
        readings = [
            Reading(name, "", rate, floor, hardware(by_name[name])) for name, rate in rates.items()
        ]
        return list(judge_readings(check_id, "RAM copies", "GB/s", readings, _MEMORY_SHARE, remedy))

    # Anything else that runs slows it, so a low figure has to repeat.
    for attempt in ("second", "third"):
        low = [
            survey.cluster.hosts[h]
            for result in findings()
            if result.status in ("warn", "fail")
            for h in result.hosts
        ]
        if survey.evidence.can_give(name := f"{check_id} {attempt}"):
            for job in run_alone(survey, name, low, of_the_system, "memory").jobs:
                rates[job.hosts[0]] = max(
                    [rates[job.hosts[0]], *(record["rate"] for record in job.records())]
                )
    yield from findings()
    yield from folded(
        {job.hosts[0]: unanswered(job.failure()) for job in solos.jobs if job.failure()}
    )
    yield from skipped(solos.taken)


@check(
    "host.openmp",
    "A job gets at least half the host's CPUs. With n cores, from four on, PyTorch is max(1.5, "
    "n/4) times as fast as with one. A warning",
    needs=Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    level="full",
)
def openmp(survey: Survey) -> Iterator[Result]:
    find = partial(with_torch, survey, cuda=False)
    solos = run_alone(survey, "host.openmp", _compute_hosts(survey), find, "openmp")
    results = {
        job.hosts[0]: judge_openmp(survey.machines[job.hosts[0]].cpus, job) for job in solos.jobs
    }
    yield from folded({host: result for host, result in results.items() if result.status != "pass"})
    if figures := {host: r.by_host[host] for host, r in results.items() if r.status == "pass"}:
        lowest = min(figures.values())
        message = (
            "A job has the host's CPUs, "
            f"and runs at least {lowest:g} times as fast on all as on one."
        )
        yield passed(message, hosts=figures, measured=lowest, unit="x", by_host=figures)
    yield from skipped(solos.taken)


def judge_openmp(cpus: int, job: Launched) -> Result:
    if failure := job.failure():
        return unanswered(failure)
    record = job.records()[0]
    speedup = short(record["speedup"])
    cores = record["cores"]
    # Slurm may keep a few CPUs for the system, or give a job one thread of each core.
    if record["cpus"] * 2 < cpus or record["cpus"] == 1 < cpus:
        message = f"A job with the whole host is confined to {record['cpus']} of {cpus} CPUs."
        remedy = "Look at the node's CPUs in the scheduler, and at any CPU affinity of its daemon."
        return warned(message, measured=speedup, unit="x", remedy=remedy)
    if cores >= _CORES_TO_SCALE and speedup < (floor := max(1.5, cores / 4)):
        message = f"{cores} cores multiply matrices only {speedup:g} times as fast as one."
        remedy = (
            "Look at OMP_PROC_BIND and OMP_PLACES, at the CPUs' clocks, and for stray processes."
        )
        return warned(message, measured=speedup, expected=floor, unit="x", remedy=remedy)
    return passed("", by_host={job.hosts[0]: speedup})
