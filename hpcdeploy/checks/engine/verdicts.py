"""Turns figures into findings: those of pairs, and those of single hosts or devices beside their
siblings.
"""

import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hpcdeploy.agent.health.result import (
    Result,
    Status,
    failed,
    finding,
    folded,
    not_judged,
    passed,
)
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.engine.charts import Matrix
from hpcdeploy.checks.engine.search import Floor, Measurement, best_by_host, passes, sides, typical
from hpcdeploy.spec.cluster import Host

# Below these shares of what healthy hardware gives, a figure warns, and fails.
SHARE_OF_PUBLISHED = 0.85
FLOOR_OF_PUBLISHED = 0.7
# A part that is this far behind its siblings holds back every job that it is in.
FAR_BEHIND = 0.75
_UNDECIDED = (
    "Too many hosts fail for these to have met a healthy one. Mend the others, and check again."
)


def short(value: float) -> float:
    """Three significant digits, which is more than any of these measurements repeats to."""
    return round(value) if value >= 100 else float(f"{value:.3g}")


def grouped(hosts: Iterable[Host], key: Callable[[Host], Hashable]) -> list[list[Host]]:
    groups: dict[Hashable, list[Host]] = {}
    for host in hosts:
        groups.setdefault(key(host), []).append(host)
    return list(groups.values())


def hardware(host: Host) -> Hashable:
    """Hosts are siblings when this is equal.

    Where the file declares none, its groups are all there is to go by.
    """
    spec = host.group.spec
    return (spec.gpus, spec.cpu_count, spec.memory) if spec.gpus or spec.cpu_count else host.group


@dataclass(frozen=True)
class Wording:
    """How one check of pairs speaks.

    `figure` and `fault` give a clause about a passing and a failing trial.
    """

    unit: str | None
    figure: Callable[[float], str]
    fault: Callable[[Measurement], str]
    remedy: str
    # The parts that a failing trial points at.
    devices: Callable[[Measurement], Iterable[str]] = lambda trial: ()


def judge_pairs(
    hosts: Sequence[str], trials: Sequence[Measurement], floor: float, words: Wording
) -> Iterator[Result]:
    best = best_by_host(trials)
    found = sides([host for host in hosts if host in best], trials, floor)
    if not found:
        return
    expected = short(floor) if words.unit and floor else None

    def failure(
        culprits: Sequence[str], trial: Measurement, after: str, remedy: str, pinned: bool
    ) -> Result:
        measured = short(trial.value) if words.unit else None
        message = f"{words.fault(trial)}{after}."
        return failed(
            message,
            hosts=culprits,
            measured=measured,
            expected=expected,
            unit=words.unit,
            remedy=remedy,
            pinned=pinned,
            devices=words.devices(trial),
        )

    core = found[0]
    if len(core) == 1:
        tested = [side[0] for side in found]
        trial = max(trials, key=lambda trial: trial.value)
        yield failure(
            tested, trial, ". No pair of these hosts does better", words.remedy, pinned=False
        )
        return
    figures = {host: short(best[host].value) for host in core} if words.unit else {}
    lowest = min(figures.values(), default=None)
    message = f"{words.figure(lowest or 0)}."
    yield passed(
        message, hosts=core, measured=lowest, expected=expected, unit=words.unit, by_host=figures
    )

    alone: dict[str, Result | None] = {}
    healthy = set(core)
    met_core = {
        host for trial in trials if not healthy.isdisjoint(trial.hosts) for host in trial.hosts
    }
    for side in found[1:]:
        if met_core.isdisjoint(side):
            alone |= dict.fromkeys(side, not_judged(_UNDECIDED))
            continue
        if len(side) == 1:
            alone[side[0]] = failure((), best[side[0]], "", words.remedy, pinned=True)
            continue
        members = set(side)
        crossing = [trial for trial in trials if len(members.intersection(trial.hosts)) == 1]
        # Failures with a host that is bad by itself say nothing about the split.
        trial = max(crossing, key=lambda trial: (not healthy.isdisjoint(trial.hosts), trial.value))
        after = (
            f". That is only between {fold(side)} and {fold(core)}, and each side is healthy within"
        )
        yield failure(side, trial, after, "Check the link between their switches.", pinned=False)
    yield from folded(alone)


def rate_fault(what: str, floor: float) -> Callable[[Measurement], str]:
    def fault(trial: Measurement) -> str:
        if not trial.value:
            return f"{what}: {trial.note}"
        return f"{what}: {short(trial.value):g} GB/s, under the floor of {short(floor):g}"

    return fault


def rate_floor(lowest: float | None) -> Floor:
    """A pair is slow below `lowest`, or at less than half of what pairs typically achieve."""
    return lambda trials: max(lowest or 0, typical(trials) / 2)


def matrix(
    title: str, unit: str, hosts: Sequence[str], trials: Iterable[Measurement], floor: float
) -> Matrix:
    cells = {(t.hosts[0], t.hosts[1]): (short(t.value), passes(t, floor)) for t in trials}
    return Matrix(title, unit, list(hosts), cells)


@dataclass(frozen=True)
class Reading:
    host: str
    # Such as `GPU 3`. Empty for the host as a whole.
    device: str
    value: float
    floor: float | None
    # Readings with an equal one are compared with each other.
    family: Hashable
    # What healthy hardware of the kind is known to give.
    published: float | None = None
    share_of_published: float = SHARE_OF_PUBLISHED


class _Verdict(NamedTuple):
    status: Status
    limit: float | None
    words: str


def judge_readings(
    check: str,
    what: str,
    unit: str,
    readings: Sequence[Reading],
    share: float,
    remedy: str,
    failing_share: float = 0,
) -> Iterator[Result]:
    """A reading fails below its floor, or below `failing_share` of its siblings' median.

    It is a warning below `share` of its siblings' median, or well below a published figure.
    """
    families: dict[Hashable, list[float]] = {}
    by_host: dict[str, list[Reading]] = {}
    for reading in readings:
        families.setdefault(reading.family, []).append(reading.value)
        by_host.setdefault(reading.host, []).append(reading)
    usual = {family: statistics.median_high(values) for family, values in families.items()}

    def verdict(reading: Reading) -> _Verdict:
        siblings = usual[reading.family]
        if reading.floor and reading.value < reading.floor:
            return _Verdict("fail", reading.floor, f", under the floor of {short(reading.floor):g}")
        if reading.value < (limit := failing_share * siblings):
            return _Verdict("fail", limit, f", where siblings give {short(siblings):g}")
        if reading.value < share * siblings:
            return _Verdict("warn", share * siblings, f", where siblings give {short(siblings):g}")
        if reading.value < (limit := reading.share_of_published * (reading.published or 0)):
            return _Verdict("warn", limit, f", where healthy hosts give {reading.published:g}")
        if reading.floor:
            return _Verdict("pass", reading.floor, " or more" if len(readings) > 1 else "")
        if len(families[reading.family]) > 1:
            return _Verdict("pass", None, " or more, as its siblings. There is no floor for it")
        return _Verdict("skip", None, ". There is no sibling or known peak to compare it with")

    # The worst reading of each host, with the hosts of which the same can be said.
    alike: dict[tuple[_Verdict, Hashable, tuple[str, ...]], list[Reading]] = {}
    order = ("fail", "warn", "pass", "skip")
    for own in by_host.values():
        worst = min(own, key=lambda one: (order.index(verdict(one).status), one.value))
        said = verdict(worst)
        low = [r for r in own if said.status in order[:2] and verdict(r).status == said.status]
        devices = tuple(reading.device for reading in low if reading.device)
        alike.setdefault((said, worst.family, devices), []).append(worst)
    advice = {"pass": None, "skip": f"Give {check} a `min` under `checks`."}
    for (said, _, devices), members in alike.items():
        figures = {reading.host: short(reading.value) for reading in members}
        lowest = min(figures.values())
        where = f" on {', '.join(devices)}" if devices else ""
        yield finding(
            said.status,
            f"{what}{where}: {lowest:g} {unit}{said.words}.",
            hosts=figures,
            measured=lowest,
            expected=said.limit and short(said.limit),
            unit=unit,
            remedy=advice.get(said.status, remedy),
            by_host=figures,
            devices=devices,
        )


def usual_value(values: Iterable[int]) -> int:
    """The value that most hosts have; of those that tie, the highest."""
    return max(statistics.multimode(values))
