"""usage: the GPU and CPU hours that jobs have used."""

from dataclasses import dataclass, field

from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.probe.question import A, Question
from hpcdeploy.agent.schedulers.slurm_usage import BY, Usage
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.maintenance.drains import scheduler_host
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import choices, moment
from hpcdeploy.operations.source import Source
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.scheduler_folders import setup_of

_REMEDY = "It needs Slurm, with `scheduler.accounting: true`."


@dataclass(frozen=True)
class UsageRequest:
    source: Source
    since: str
    by: str
    until: str | None = None


@dataclass
class UsageResult(Outcome):
    usage: list[Usage] = field(default_factory=list)
    since: str | None = None
    by: str | None = None
    until: str | None = None


def usage(request: UsageRequest, listener: Listener) -> UsageResult:
    result = UsageResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        result.by = choices("--by", [request.by], BY)[-1]
        since, until = period(request.since, request.until)
        result.since = timestamp(since)
        result.until = None if until is None else timestamp(until)
        question = require_records(setup_of(cluster).usage(since, result.by, until))
        result.usage = read_records(cluster, question)
        if hours := sum(row.unmeasured_gpu_hours for row in result.usage):
            result.warn([why_not_measured(cluster, hours)])
    return result


def period(since: str, until: str | None) -> tuple[float, float | None]:
    start = moment("--since", since)
    end = moment("--until", until) if until else None
    if end is not None and end <= start:
        message = f"The period would end before it begins, at {timestamp(start)}."
        raise BadInput(Problem("usage", message, "Give an earlier --since.", path="--until"))
    return start, end


def require_records(question: Question[A] | None) -> Question[A]:
    if not question:
        raise _no_records()
    return question


def _no_records() -> BadInput:
    return BadInput(Problem("usage", "hpcdeploy cannot read this scheduler's records.", _REMEDY))


def read_records(cluster: Cluster, question: Question[A]) -> A:
    if not (host := scheduler_host(cluster)):
        raise _no_records()
    try:
        return ask(cluster, {host: [question]}).of(host)[question]
    except Unknown as error:
        message = f"The records on {host} cannot be read: {str(error).rstrip('.')}."
        raise Failure(Problem("accounting", message, _REMEDY)) from None


def why_not_measured(cluster: Cluster, hours: float) -> Problem:
    lead = f"Of {hours:,.1f} GPU hours, it is not known how many were idle"
    if cluster.spec.scheduler and cluster.spec.scheduler.nvml:
        why = "Slurm has no true record of those jobs"
        remedy = (
            "It measures jobs from 23.02 on, those with several GPUs from 24.05.1 on, "
            "and none that ran before `scheduler.nvml` was set."
        )
    else:
        why = "Slurm measures that only through NVML"
        remedy = (
            "`scheduler.nvml: true` turns it on. That can take nodes out of service, "
            'so first read "Idle GPUs" in docs/nvidia.md.'
        )
    return Problem("not-measured", f"{lead}: {why}.", remedy)
