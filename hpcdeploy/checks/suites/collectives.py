"""All-reduces are right and fast: within each GPU host, across GPU hosts, and on Gloo across hosts
without GPUs.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from hpcdeploy.agent.health.result import Result, failed, skipped
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.engine.charts import Curves
from hpcdeploy.checks.engine.launch import (
    HAS_PMIX,
    MAX_DIRECT_TEAM,
    Launched,
    Launcher,
    program,
)
from hpcdeploy.checks.engine.pythons import NO_TORCH, with_torch
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.search import Measurement, Team
from hpcdeploy.checks.engine.survey import Survey, text_of
from hpcdeploy.checks.engine.teams import Inquiries, Inquiry, investigate, judge_inquiries
from hpcdeploy.checks.engine.verdicts import (
    FAR_BEHIND,
    Reading,
    Wording,
    grouped,
    hardware,
    judge_readings,
    matrix,
    rate_fault,
    rate_floor,
)
from hpcdeploy.checks.readers import nccl
from hpcdeploy.checks.suites import floors
from hpcdeploy.checks.suites.gpu_state import STATE, states, unloadable
from hpcdeploy.checks.suites.rdma import PORTS
from hpcdeploy.spec.cluster import Host

_MIB = 2**20
_SIZES = {
    "nccl": [_MIB * 4**power for power in range(7)],
    "gloo": [_MIB // 16 * 4**power for power in range(5)],
}
_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP,NET"}
_KEEP = rf"^\{{|{nccl.ROUTE_LINES}|{nccl.TABLE_LINES}|NCCL WARN|Test CUDA failure"
_REMEDY = (
    "Look at the host's net, gpu and nccl.transport findings, "
    "and for processes that are stuck there."
)


def read_allreduce(job: Launched, ranks: int) -> Measurement:
    """Its value is the bus bandwidth at the largest size in GB/s, and its detail that at each size."""
    if failure := job.failure():
        return Measurement(job.hosts, 0, failure)
    factor = 2 * (ranks - 1) / ranks
    if records := job.records():
        curve = {
            str(record["bytes"]): record["bytes"] / record["seconds"] * factor / 1e9
            for record in records
        }
        wrong = any(record["wrong"] for record in records)
        whole = {record["world"] for record in records} == {ranks}
    else:
        rows = [
            row
            for table in nccl.read_tables("\n".join(x for rank in job.ranks for x in rank.out))
            for row in table.rows
        ]
        curve = {str(row.size): row.bus for row in rows}
        wrong = any(row.wrong for row in rows)
        # A build without MPI makes a world of each host, and each then prints its own table.
        whole = len(curve) == len(rows)
    if not curve or wrong or not whole:
        note = (
            "the sums are wrong"
            if wrong
            else f"the ranks do not form one world of {ranks}"
            if curve
            else "it gave no result"
        )
        return Measurement(job.hosts, 0, note)
    return Measurement(job.hosts, curve[max(curve, key=int)], "", curve)


class _Runs:
    """The all-reduces of one check, through PyTorch or else through the site's nccl-tests."""

    def __init__(self, survey: Survey, hosts: Sequence[Host], backend: str) -> None:
        self._survey = survey
        self._backend = backend
        self._pythons = with_torch(survey, hosts, cuda=backend == "nccl")
        without = [host for host in hosts if host.name not in self._pythons]
        found = survey.ask(
            {
                h.name: survey.as_user(h, "command -v all_reduce_perf", 20)
                for h in without
                if backend == "nccl"
            }
        )
        unable = {
            host.name: NO_TORCH
            for host in without
            if not (host.name in found and text_of(found[host.name]))
        }
        self.launcher = Launcher(survey, (host for host in hosts if host.name not in unable))
        self.launcher.taken |= unable
        self.logs: dict[str, list[str]] = {}
        free = (host for host in hosts if host.name not in self.launcher.taken)
        self.pools = grouped(
            free,
            lambda h: (hardware(h), self._pythons.get(h.name), self.launcher.partition(h)),
        )

    def can_span(self, host: Host) -> bool:
        """nccl-tests need MPI to span hosts, which only the scheduler starts."""
        return host.name in self._pythons or bool(self.launcher.partition(host))

    def measure(self, teams: Sequence[Team]) -> list[Measurement]:
        if not teams:
            return []
        first = self._survey.cluster.hosts[teams[0][0]]
        sizes = _SIZES[self._backend]
        ranks = (
            first.group.spec.gpu_count
            if self._backend == "nccl"
            else 2
            if len(teams[0]) == 1
            else 1
        )
        run = partial(self.launcher.run, teams, variables=_LOGGING, keep=_KEEP)
        if python := self._pythons.get(first.name):
            jobs = run(
                program(
                    "allreduce", self._backend, self._survey.seconds, *sizes, python=python.command
                ),
                python.environment,
                ranks,
            )
        else:
            jobs = run(
                f"all_reduce_perf -b {sizes[0]} -e {sizes[-1]} -f 4 -g {ranks}",
                srun_options=f"--mpi=$({HAS_PMIX} && echo pmix || echo pmi2)",
            )
        for rank in (rank for job in jobs for rank in job.ranks):
            lines = [line[line.index("NCCL INFO") :] for line in rank.out if "NCCL INFO" in line]
            self.logs[rank.host] = list(
                {
                    x.rpartition(" via ")[2]: x for x in (*self.logs.get(rank.host, ()), *lines)
                }.values()
            )
        return [read_allreduce(job, ranks * len(job.hosts)) for job in jobs]


def _gpu_hosts(survey: Survey) -> tuple[list[Host], dict[str, str]]:
    unfit = unloadable(survey)
    return [host for host in states(survey) if host.name not in unfit], unfit


def _curve(trial: Measurement) -> list[tuple[int, float]]:
    return sorted((int(size), rate) for size, rate in trial.detail.items())


@check(
    "nccl.allreduce.node",
    "Among a host's GPUs, sums are right and the bus bandwidth reaches its floor. An all-reduce "
    "that does not end breaks jobs",
    needs=Needs.SIBLINGS | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE],
    level="full",
    unit="GB/s",
)
def node(survey: Survey) -> Iterator[Result]:
    check_id = "nccl.allreduce.node"
    (hosts, unfit) = _gpu_hosts(survey)
    by_name = survey.cluster.hosts
    hosts = [host for host in hosts if host.group.spec.gpu_count > 1]

    def gather() -> Inquiries:
        runs = _Runs(survey, hosts, "nccl")
        trials = [
            trial for pool in runs.pools for trial in runs.measure([(host.name,) for host in pool])
        ]
        return Inquiries(
            [Inquiry(list(trial.hosts), trial) for trial in trials], runs.launcher.taken
        )

    found = survey.evidence.keep(check_id, Inquiries, gather) if hosts else Inquiries([], {})
    trials = {by_name[one.hosts[0]]: one.whole for one in found.inquiries if one.whole}
    given = survey.minimum(check_id)
    readings = [
        Reading(
            h.name,
            "",
            t.value,
            given or floors.within_host(h),
            hardware(h),
            None if given else floors.published_within_host(h),
        )
        for h, t in trials.items()
        if t.value
    ]
    remedy = "Look at `gpu.nvlink`, `gpu.acs`, `gpu.iommu` and `scheduler.shm`."
    yield from judge_readings(
        check_id, "Bus bandwidth among a host's GPUs", "GB/s", readings, 0.8, remedy, FAR_BEHIND
    )
    for trial in (trial for trial in trials.values() if not trial.value):
        yield failed(
            f"An all-reduce among the host's GPUs: {trial.note}.",
            hosts=trial.hosts,
            remedy=remedy,
            harm=Harm.BREAKS_JOBS,
        )
    yield from skipped(
        found.taken | {h: why for h, why in unfit.items() if by_name[h].group.spec.gpu_count > 1}
    )
    if readings:
        lines = {host.name: _curve(trial) for host, trial in trials.items() if trial.value}
        survey.charts.append(
            Curves(
                "All-reduce within a host", lines, min(reading.floor or 0 for reading in readings)
            )
        )


def _lowest(survey: Survey, check_id: str, team: Sequence[str]) -> float:
    return survey.minimum(check_id) or min(
        floors.across_hosts(
            survey.cluster, survey.cluster.hosts[name], floors.rail_rates(survey, name)
        )
        for name in team
    )


def _across(survey: Survey, check_id: str, hosts: list[Host], backend: str) -> Inquiries:
    def gather() -> Inquiries:
        runs = _Runs(survey, hosts, backend)
        inquiries = []
        for pool in runs.pools:
            names = [host.name for host in pool]
            if backend == "nccl" and (len(pool) == 1 or not runs.can_span(pool[0])):
                why = "no idle host with the same GPUs can be in one job with it"
                runs.launcher.taken |= dict.fromkeys(names, why)
                continue
            parts = 1 if runs.launcher.partition(pool[0]) else -(-len(names) // MAX_DIRECT_TEAM)
            for team in (
                tuple(names[part * len(names) // parts : (part + 1) * len(names) // parts])
                for part in range(parts)
            ):
                inquiries.append(
                    investigate(
                        team, runs.measure, runs.launcher.taken, _lowest(survey, check_id, team)
                    )
                )
        return Inquiries(inquiries, runs.launcher.taken, runs.logs)

    return survey.evidence.keep(check_id, Inquiries, gather) if hosts else Inquiries([], {})


def _judge_across(survey: Survey, check_id: str, what: str, found: Inquiries) -> Iterator[Result]:
    def words(floor: float) -> Wording:
        return Wording(
            unit="GB/s",
            figure=f"{what}: right sums at a bus bandwidth of {{:g}} GB/s".format,
            fault=rate_fault(what, floor),
            remedy=_REMEDY,
        )

    for one in (one for one in found.inquiries if one.hosts):
        lowest = _lowest(survey, check_id, one.hosts)
        floor = rate_floor(lowest)(one.pairs)
        if one.pairs:
            survey.charts.append(matrix(f"{what}, in pairs", "GB/s", one.hosts, one.pairs, floor))
        shown: Mapping[str, Measurement] = {
            fold(t.hosts): t for t in [*one.pairs, *filter(None, [one.whole])] if t.value
        }
        if shown:
            survey.charts.append(
                Curves(what, {label: _curve(trial) for label, trial in shown.items()}, floor)
            )
    return judge_inquiries(found, partial(_lowest, survey, check_id), words)


def across_gpus(survey: Survey) -> Inquiries:
    hosts, unfit = _gpu_hosts(survey)
    if sum(bool(host.group.spec.gpus) for host in survey.cluster.hosts.values()) < 2:
        return Inquiries([], {})
    found = _across(survey, "nccl.allreduce.cluster", hosts, "nccl")
    return replace(found, taken=found.taken | unfit)


@check(
    "nccl.allreduce.cluster",
    "Across GPU hosts, sums are right and the bus bandwidth reaches its floor",
    needs=Needs.PEER | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE, PORTS],
    level="full",
    unit="GB/s",
)
def cluster(survey: Survey) -> Iterator[Result]:
    check_id = "nccl.allreduce.cluster"
    for result in _judge_across(survey, check_id, "An NCCL all-reduce", across_gpus(survey)):
        yield result if survey.minimum(check_id) else floors.against_published(survey, result)


@check(
    "mpi.collective",
    "An all-reduce on Gloo is right and fast enough, among compute hosts without GPUs",
    needs=Needs.PEER | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    level="full",
    unit="GB/s",
)
def without_gpus(survey: Survey) -> Iterator[Result]:
    hosts = [host for host in survey.hosts if host.has("compute") and not host.group.spec.gpus]
    return _judge_across(
        survey,
        "mpi.collective",
        "A Gloo all-reduce",
        _across(survey, "mpi.collective", hosts, "gloo"),
    )
