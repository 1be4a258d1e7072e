"""An MPI all-reduce gives every rank the right sum and the right world size."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial

from hpcdeploy.agent.health.result import Result, not_judged, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.checks.engine.launch import Launched, Launcher, program
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.search import Measurement, Team
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.engine.teams import Inquiries, Inquiry, investigate, judge_inquiries
from hpcdeploy.checks.engine.verdicts import Wording, grouped
from hpcdeploy.envs.request import package_names
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.scheduler_folders import setup_of

_IS_OPEN_MPI = '[ -e "$CONDA_PREFIX/bin/ompi_info" ]'
_PMI = f"--mpi=$(if {_IS_OPEN_MPI}; then echo pmix; else echo pmi2; fi)"
_ON_ONE_HOST = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}
# mpiexec would take the job that it finds itself in for its own, which has room for one task.
_OUTSIDE_JOB = "unset $(env | grep -oE '^(SLURM|PMIX|PMI)_\\w*'); "


@check(
    "mpi.allreduce",
    "One rank on each idle node gets the right sum and world size. Without Slurm, two ranks "
    "within each host",
    needs=Needs.PEER,
    harm=Harm.BREAKS_JOBS,
)
def allreduce(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    for name in sorted(cluster.spec.environments):
        hosts = [
            host for host in survey.among(cluster.environment_hosts(name)) if host.has("compute")
        ]
        if hosts and "mpi4py" in package_names(cluster, name):
            found = survey.evidence.keep(
                f"mpi.allreduce {name}", Inquiries, partial(_gather, survey, name, hosts)
            )
            yield from judge_inquiries(found, lambda _: 0, partial(_words, name))
            if not (cluster.queue and cluster.queue.starts_ranks) and len(hosts) > 1:
                message = f"{name}: this check starts MPI across hosts only through Slurm."
                yield not_judged(message, hosts=tuple(host.name for host in hosts))
            elif _lacks_pmix(cluster, name) and len(hosts) > 1:
                message = f"{name}: this Slurm has no PMIx, so srun cannot start Open MPI."
                remedy = "Use MPICH, or a Slurm of your own."
                names = tuple(host.name for host in hosts)
                yield warned(message, hosts=names, remedy=remedy)


def _lacks_pmix(cluster: Cluster, name: str) -> bool:
    return "mpich" not in package_names(cluster, name) and not setup_of(cluster).has_pmix(cluster)


def _words(name: str, _floor: float) -> Wording:
    remedy = (
        "See first whether the net and scheduler checks pass, "
        "then whether `srun --mpi=list` suits the MPI."
    )
    return Wording(
        unit=None,
        figure=lambda _: f"{name}: every rank has the right sum",
        fault=lambda trial: f"{name}: {trial.note}",
        remedy=remedy,
    )


def _gather(survey: Survey, name: str, hosts: list[Host]) -> Inquiries:
    launcher = Launcher(survey, hosts)

    def across(teams: Sequence[Team]) -> list[Measurement]:
        return [
            read_sums(job, len(job.hosts))
            for job in launcher.run(teams, program("mpi_sum"), name, srun_options=_PMI)
        ]

    pools = grouped((host for host in hosts if host.name not in launcher.taken), launcher.partition)
    if _lacks_pmix(survey.cluster, name):
        pools = []
    teams = [
        tuple(host.name for host in pool)
        for pool in pools
        if len(pool) > 1 and launcher.partition(pool[0])
    ]
    inquiries = [investigate(team, across, launcher.taken, None) for team in teams]
    start = (
        f"{_OUTSIDE_JOB}exec mpiexec $(if {_IS_OPEN_MPI}; then echo --oversubscribe; "
        f"fi) -n 2 {program('mpi_sum')}"
    )
    in_teams = {host for team in teams for host in team}
    jobs = launcher.run(
        [(h.name,) for h in hosts if h.name not in in_teams],
        f"sh -c {shlex.quote(start)}",
        name,
        variables=_ON_ONE_HOST,
    )
    inquiries += [Inquiry(list(job.hosts), read_sums(job, 2)) for job in jobs]
    return Inquiries(inquiries, launcher.taken)


def read_sums(job: Launched, ranks: int) -> Measurement:
    records = job.records()
    expected = ranks * (ranks + 1) // 2
    if failure := job.failure():
        return Measurement(job.hosts, 0, failure)
    if sorted((record["rank"], record["world"]) for record in records) != [
        (rank, ranks) for rank in range(ranks)
    ]:
        sizes = ", ".join(map(str, sorted({record["world"] for record in records}))) or "none"
        return Measurement(
            job.hosts, 0, f"{len(records)} of {ranks} ranks answered, with world size {sizes}"
        )
    if wrong := [total for record in records for total in record["sums"] if total != expected]:
        return Measurement(job.hosts, 0, f"the sum is {wrong[0]:g}, not {expected}")
    return Measurement(job.hosts, 1)
