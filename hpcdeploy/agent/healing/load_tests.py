"""Load tests of idle nodes: when one is due, and what its figures say."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hpcdeploy.agent.healing.case import Case
from hpcdeploy.agent.healing.record import SPEED, Fault, Load, Record
from hpcdeploy.agent.healing.rules import Rules
from hpcdeploy.agent.health.traits import Harm
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.base.hostlist import expand

JOB_NAME = "hpcdeploy-load-test"
MINUTES = 5
# What each figure is of, and its unit.
FIGURES = {"compute": ("multiplies", "TFLOPS"), "memory": ("copies", "GB/s")}
# Of the siblings' median, and of the GPU's own best.
_LEAST_SHARE = 0.85
_FEWEST_SIBLINGS = 3
_MOST_AT_ONCE = 8
# After a test that gave way, and between the tests of a node that is out for its figures.
_RETRY_SECONDS = 3600
# Slurm's reasons for a job that an idle node might help.
_WANTS_NODES = ("None", "Resources", "Priority", "Nodes required", "Nodes_required", "ReqNode")


def judge(cases: Mapping[str, Case]) -> None:
    fresh = [case for case in cases.values() if case.has_new_load]
    usual = _medians([case.record.load for case in cases.values()]) if fresh else {}
    for case in fresh:
        record = case.record
        load = record.load
        assert load
        best = record.best if record.best and _is_alike(record.best, load) else None
        if load.wrong:
            fault = Fault(SPEED, f"GPU {load.wrong[0]} gives wrong results under load.")
        elif load.untested and (load.figures or record.best):
            fault = Fault(SPEED, f"The load test fails: {load.untested}.", Harm.UNSURE)
        elif load.untested:
            # It has never run there, so the node may only lack PyTorch.
            continue
        elif slow := next(_slow_gpus(load, best, usual), None):
            fault = Fault(SPEED, slow, Harm.SLOWS_JOBS)
        else:
            record.best = _best_of(load, best or load)
            case.checked(case.now, [SPEED], [])
            continue
        case.checked(case.now, [], [fault])


def _is_alike(one: Load, other: Load) -> bool:
    sizes = [{name: len(values) for name, values in load.figures.items()} for load in (one, other)]
    return one.family == other.family and sizes[0] == sizes[1]


def _best_of(load: Load, best: Load) -> Load:
    figures = {name: list(map(max, own, best.figures[name])) for name, own in load.figures.items()}
    return replace(load, figures=figures)


def _medians(loads: Sequence[Load | None]) -> dict[tuple[str, str], float]:
    """By family and figure."""
    values: dict[tuple[str, str], list[float]] = {}
    for load in loads:
        if load and load.family:
            for name, own in load.figures.items():
                values.setdefault((load.family, name), []).extend(own)
    return {
        key: statistics.median(own) for key, own in values.items() if len(own) >= _FEWEST_SIBLINGS
    }


def _slow_gpus(
    load: Load, best: Load | None, usual: Mapping[tuple[str, str], float]
) -> Iterator[str]:
    for name, (verb, unit) in FIGURES.items():
        for index, value in enumerate(load.figures.get(name, ())):
            references = {
                "its siblings at": usual.get((load.family, name), 0),
                "once did at": best.figures[name][index] if best else 0,
            }
            for whose, reference in references.items():
                if value < _LEAST_SHARE * reference:
                    yield f"GPU {index} {verb} at {value:.0f} {unit}, and {whose} {reference:.0f}."


def awaits_retest(rules: Rules, case: Case) -> bool:
    """No job reaches a drained node, so it is told to run the test itself."""
    record = case.record
    if SPEED not in record.faults or record.hold or record.claim or not rules.load_interval:
        return False
    age = case.now - record.faults[SPEED].last_seen
    tried = case.now - record.load.at if record.load else age
    is_due = min(age, tried) >= min(rules.load_interval, _RETRY_SECONDS)
    return is_due and case.node.parked and case.node.answers


class QueuedJob(NamedTuple):
    id: str
    name: str
    user: str
    state: str
    partitions: str
    reason: str


@dataclass
class Jobs:
    # Each node with the partition to run in.
    start: dict[str, str] = field(default_factory=dict)
    cancel: list[str] = field(default_factory=list)


def due(
    rules: Rules, records: Mapping[str, Record], nodes: Mapping[str, Node], now: float
) -> list[str]:
    """Suspected nodes first, then those that have waited longest. Notes since when each is idle."""
    found = {}
    for name in expand(rules.load_tested):
        if name not in nodes or name not in records:
            continue
        record = records[name]
        is_idle = nodes[name].idle and not record.is_out
        record.idle_since = (record.idle_since or now) if is_idle else 0
        tested = record.load.at if record.load else 0
        is_suspected = record.suspected > max(tested, record.load_started)
        is_stale = (
            now - tested >= rules.load_interval
            and now - record.load_started >= min(rules.load_interval, _RETRY_SECONDS)
            # Not in the gap between two jobs.
            and now - record.idle_since >= 2 * rules.interval
        )
        if is_idle and (is_suspected or is_stale):
            found[name] = (not is_suspected, tested)
    return sorted(found, key=found.__getitem__)


def may_be_running(records: Mapping[str, Record], now: float) -> bool:
    return any(now - record.load_started < 2 * MINUTES * 60 for record in records.values())


def schedule(
    rules: Rules, names: Sequence[str], nodes: Mapping[str, Node], queue: Sequence[QueuedJob]
) -> Jobs:
    """No test starts or goes on where a user's job waits for nodes."""
    ours = [job for job in queue if (job.name, job.user) == (JOB_NAME, "root")]
    wanted = {
        partition
        for job in queue
        if job.state == "PENDING" and job.reason.startswith(_WANTS_NODES) and job not in ours
        for partition in job.partitions.split(",")
    }
    # A partition is needed too if it shares a node with one that is.
    needed = {
        name for node in nodes.values() if node.partitions & wanted for name in node.partitions
    }
    jobs = Jobs()
    # One that waits has lost its node to another job.
    jobs.cancel = [
        job.id
        for job in ours
        if job.partitions in needed or (job.state == "PENDING" and job.reason != "None")
    ]
    room = max(min(rules.max_out, _MOST_AT_ONCE) - len(ours), 0)
    free = [name for name in names if not nodes[name].partitions & needed]
    jobs.start = {name: min(nodes[name].partitions) for name in free[:room]}
    return jobs
