"""usage: the GPU and CPU hours that jobs have used."""

from dataclasses import dataclass, field

from hpcdeploy.agent.health.events import timestamp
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


@dataclass(frozen=True)
class UsageRequest:
    source: Source
    since: str
    by: str


@dataclass
class UsageResult(Outcome):
    usage: list[Usage] = field(default_factory=list)
    since: str | None = None
    by: str | None = None


def usage(request: UsageRequest, listener: Listener) -> UsageResult:
    result = UsageResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        result.by = choices("--by", [request.by], BY)[-1]
        since = moment("--since", request.since)
        result.since = timestamp(since)
        question = setup_of(cluster).usage(since, result.by)
        remedy = "It needs Slurm, with `scheduler.accounting: true`."
        if not question or not (host := scheduler_host(cluster)):
            raise BadInput(
                Problem("usage", "hpcdeploy cannot read this scheduler's records.", remedy)
            )
        try:
            result.usage = ask(cluster, {host: [question]}).of(host)[question]
        except Unknown as error:
            message = f"The records on {host} cannot be read: {str(error).rstrip('.')}."
            raise Failure(Problem("accounting", message, remedy)) from None
        if hours := sum(row.unmeasured_gpu_hours for row in result.usage):
            result.warn([why_not_measured(cluster, hours)])
    return result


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
