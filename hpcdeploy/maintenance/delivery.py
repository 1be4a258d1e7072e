"""What a cluster delivered in a period, from its jobs' runs and its nodes' events."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from hpcdeploy.agent.healing.reasons import SILENT
from hpcdeploy.agent.healing.record import CRASH
from hpcdeploy.agent.health.events import Event, timestamp
from hpcdeploy.agent.health.traits import Harm
from hpcdeploy.agent.schedulers.slurm_runs import JobRun
from hpcdeploy.base import hostlist
from hpcdeploy.checks.engine.registry import all_checks
from hpcdeploy.maintenance.outages import FaultSpan, spans

# A job that fails this soon before a fault is found on its node is put down to that fault.
NOTICE_SECONDS = 600
_BROKEN = ("FAILED", "NODE_FAIL", "BOOT_FAIL", "REQUEUED")
_HOUR = 3600
_MOST_STEPS = 62

# `from` cannot be the name of an attribute.
Incident = TypedDict(
    "Incident",
    {
        "hosts": list[str],
        "check": str,
        "message": str,
        "from": str,
        "to": str | None,
        "jobs": list[str],
        "notice_seconds": float | None,
        "repair_seconds": float | None,
    },
)


class Period(NamedTuple):
    start: float
    end: float

    def overlap(self, start: float, end: float) -> float:
        return max(min(self.end, end) - max(self.start, start), 0)


@dataclass(frozen=True)
class GpuHours:
    capacity: float
    used: float
    idle: float
    lost: float
    # The part of `idle` on nodes that were out with no fault.
    maintenance: float
    # The part of `used` in runs that a fault ended.
    wasted: float


@dataclass(frozen=True)
class Step:
    """A part of the period, with its GPU hours."""

    start: str
    capacity: float
    used: float
    lost: float


@dataclass(frozen=True)
class Durations:
    count: int
    median_seconds: float
    longest_seconds: float


def durations(seconds: Sequence[float | None]) -> Durations | None:
    known = [one for one in seconds if one is not None]
    return Durations(len(known), statistics.median(known), max(known)) if known else None


def _may_have_ended(fault: FaultSpan, run: JobRun) -> bool:
    if run.state not in _BROKEN or fault.check in _only_slowing():
        return False
    # A node that could report an exit code was still alive.
    has_reported = run.state == "FAILED" and run.nodes == fault.host
    return not (has_reported and fault.check in (SILENT, CRASH))


@functools.cache
def _only_slowing() -> set[str]:
    return {name for name, check in all_checks().items() if check.traits.harm == Harm.SLOWS_JOBS}


class Delivery:
    def __init__(
        self,
        period: Period,
        gpus: Mapping[str, int],
        runs: Sequence[JobRun],
        events: Sequence[Event],
    ) -> None:
        """`gpus` has each compute node. What ran on other hosts is left out."""
        self._period = period
        self._gpus = gpus
        self._runs = runs
        length = period.end - period.start
        unit = _HOUR if length <= _MOST_STEPS * _HOUR else 24 * _HOUR
        self._step = unit * math.ceil(length / unit / _MOST_STEPS)
        self._used: dict[int, float] = defaultdict(float)
        self._lost: dict[int, float] = defaultdict(float)
        self._maintenance: dict[int, float] = defaultdict(float)
        # By host: its runs, each with the GPUs that it had there.
        self._on: dict[str, list[tuple[JobRun, float]]] = defaultdict(list)
        self._hours: dict[JobRun, float] = {}
        self._count_runs()
        faults, outages = spans(event for event in events if event.host in gpus)
        self._node_seconds_out = sum(period.overlap(out.start, out.end) for out in outages)
        for out in (out for out in outages if period.overlap(out.start, out.end)):
            hours = self._lost if out.has_fault else self._maintenance
            self._spread(hours, out.start, out.end, gpus[out.host])
            # A node that is draining still runs its jobs.
            for run, held in self._on[out.host]:
                if run.start < out.end and run.end > out.start:
                    self._spread(hours, max(run.start, out.start), min(run.end, out.end), -held)
        self._ended_by_faults = {run for run in runs if run.state in ("NODE_FAIL", "BOOT_FAIL")}
        together: dict[object, list[FaultSpan]] = defaultdict(list)
        for fault in faults:
            if fault.start < period.end and fault.end >= period.start:
                together[fault.check, fault.incident or (fault.host, fault.start)].append(fault)
        self.incidents = [self._incident(alike) for alike in together.values()]

    def _count_runs(self) -> None:
        expand = functools.cache(hostlist.expand)
        for run in self._runs:
            hosts = expand(run.nodes)
            known = [host for host in hosts if host in self._gpus]
            each = run.gpus / len(hosts)
            for host in known:
                self._on[host].append((run, each))
            self._spread(self._used, run.start, run.end, each * len(known))
            self._hours[run] = each * len(known) * self._period.overlap(run.start, run.end) / _HOUR

    def _part(self, number: int) -> Period:
        start = self._period.start + number * self._step
        return Period(start, min(start + self._step, self._period.end))

    def _spread(self, hours: dict[int, float], start: float, end: float, gpus: float) -> None:
        first = int(max(start - self._period.start, 0) // self._step)
        last = math.ceil((min(end, self._period.end) - self._period.start) / self._step)
        for number in range(first, last):
            hours[number] += gpus * self._part(number).overlap(start, end) / _HOUR

    def _incident(self, faults: Sequence[FaultSpan]) -> Incident:
        start = min(fault.start for fault in faults)
        end = max(fault.end for fault in faults)
        hit = set()
        ended = set()
        for fault in faults:
            for run, _ in self._on[fault.host]:
                is_broken = _may_have_ended(fault, run)
                reach = run.end + (NOTICE_SECONDS if is_broken else 0)
                if run.start <= fault.start < reach:
                    hit.add(run)
                    if is_broken and run.end <= fault.end:
                        ended.add(run)
        self._ended_by_faults |= ended
        signs = [start - run.end for run in ended if run.end <= start]
        is_over = end <= self._period.end
        return {
            "hosts": sorted({fault.host for fault in faults}, key=hostlist.natural),
            "check": faults[0].check,
            "message": faults[0].message,
            "from": timestamp(start),
            "to": timestamp(end) if is_over else None,
            "jobs": sorted({run.job for run in hit}, key=hostlist.natural),
            "notice_seconds": max(signs, default=None),
            "repair_seconds": end - start if is_over else None,
        }

    def _capacity(self, period: Period) -> float:
        return sum(self._gpus.values()) * (period.end - period.start) / _HOUR

    def gpu_hours(self) -> GpuHours:
        capacity = self._capacity(self._period)
        used = sum(self._used.values())
        lost = max(sum(self._lost.values()), 0)
        return GpuHours(
            capacity=round(capacity, 3),
            used=round(used, 3),
            idle=round(max(capacity - used - lost, 0), 3),
            lost=round(lost, 3),
            maintenance=round(max(sum(self._maintenance.values()), 0), 3),
            wasted=round(sum(self._hours[run] for run in self._ended_by_faults), 3),
        )

    def steps(self) -> list[Step]:
        return [
            Step(
                start=timestamp(self._part(number).start),
                capacity=round(self._capacity(self._part(number)), 3),
                used=round(self._used[number], 3),
                lost=round(max(self._lost[number], 0), 3),
            )
            for number in range(math.ceil((self._period.end - self._period.start) / self._step))
        ]

    def availability(self) -> float:
        node_seconds = len(self._gpus) * (self._period.end - self._period.start)
        return round(1 - self._node_seconds_out / node_seconds, 6)

    def waiting(self) -> Durations | None:
        started = [run for run in self._runs if self._period.start <= run.start < self._period.end]
        return durations([max(run.start - run.eligible, 0) for run in started])

    def hours_by_account(self) -> dict[str, float]:
        hours: dict[str, float] = defaultdict(float)
        for run, own in self._hours.items():
            hours[run.account] += own
        return hours
