"""Tests a collective on all the hosts that can be in one job, and narrows a fault down to its
hosts.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

from hpcdeploy.agent.health.result import Result, failed, folded, passed, skipped
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.engine.search import (
    Measurement,
    Team,
    bisect,
    passes,
    search,
    sides,
    smallest_failing,
    typical,
)
from hpcdeploy.checks.engine.verdicts import Wording, judge_pairs, rate_floor, short

# A whole team is slow below this share of what its pairs achieve. It has further to go, and more
# hosts to wait for.
_SHARE_OF_PAIRS = 0.25


@dataclass
class Inquiry:
    hosts: list[str]
    # None if the scheduler would not start it.
    whole: Measurement | None
    pairs: list[Measurement] = field(default_factory=list)
    halves: list[Measurement] = field(default_factory=list)

    def whole_floor(self, lowest: float) -> float:
        return max(lowest, typical(self.pairs) * _SHARE_OF_PAIRS)


@dataclass
class Inquiries:
    inquiries: list[Inquiry]
    taken: dict[str, str]
    # For each host, the lines of NCCL's log that tell its routes.
    logs: dict[str, list[str]] = field(default_factory=dict)


def investigate(
    team: Team,
    measure: Callable[[Sequence[Team]], list[Measurement]],
    lost: Container[str],
    lowest: float | None,
) -> Inquiry:
    """`lowest` is None where only right or wrong counts.

    A speed needs pairs even when the whole works, to compare.
    """
    inquiry = Inquiry(list(team), next(iter(measure([team])), None))
    if len(team) > 2 and not (lowest is None and inquiry.whole and inquiry.whole.value):
        floor = rate_floor(lowest)
        inquiry.pairs = search(team, measure, floor, relative=lowest is not None, lost=lost)
        needed = inquiry.whole_floor(lowest or 0)
        if (
            inquiry.whole
            and not passes(inquiry.whole, needed)
            and _pairs_are_sound(inquiry, floor(inquiry.pairs))
        ):
            # Once more first, so that a moment's disturbance is not reported as a fault.
            inquiry.whole = max([inquiry.whole, *measure([team])], key=lambda trial: trial.value)
            inquiry.halves = [] if passes(inquiry.whole, needed) else bisect(team, measure, needed)
    inquiry.hosts = [host for host in team if host not in lost]
    return inquiry


def _pairs_are_sound(inquiry: Inquiry, floor: float) -> bool:
    return len(sides(inquiry.hosts, inquiry.pairs, floor)) == 1


def judge_inquiries(
    found: Inquiries, lowest: Callable[[list[str]], float], words: Callable[[float], Wording]
) -> Iterator[Result]:
    """`lowest` takes a team's hosts, and `words` the floor."""
    results = [
        result
        for one in found.inquiries
        if one.hosts
        for result in _judge(one, lowest(one.hosts), words)
    ]
    yield from (result for result in results if len(result.hosts) > 1)
    yield from folded({r.hosts[0]: replace(r, hosts=()) for r in results if len(r.hosts) == 1})
    yield from skipped(found.taken)


def _judge(inquiry: Inquiry, lowest: float, words: Callable[[float], Wording]) -> Iterator[Result]:
    floor = rate_floor(lowest)(inquiry.pairs)
    whole = inquiry.whole
    if not whole or (inquiry.pairs and not _pairs_are_sound(inquiry, floor)):
        yield from judge_pairs(inquiry.hosts, inquiry.pairs, floor, words(floor))
        return
    floor = inquiry.whole_floor(lowest)
    say = words(floor)
    expected = short(floor) if say.unit and floor else None
    if passes(whole, floor):
        measured = short(whole.value) if say.unit else None
        where = (
            f"all {len(whole.hosts)} hosts together" if len(whole.hosts) > 1 else "within the host"
        )
        yield passed(
            f"{say.figure(measured or 0)}, {where}.",
            hosts=whole.hosts,
            measured=measured,
            expected=expected,
            unit=say.unit,
        )
        return
    for trial in smallest_failing([whole, *inquiry.halves], floor):
        message = f"{say.fault(trial)}."
        remedy = say.remedy
        middle = len(trial.hosts) // 2
        if inquiry.pairs:
            message += " Pairs of these hosts pass."
            remedy = (
                f"Check the links between {fold(trial.hosts[:middle])} and "
                f"{fold(trial.hosts[middle:])}."
            )
        measured = short(trial.value) if say.unit else None
        yield failed(
            message,
            hosts=trial.hosts,
            measured=measured,
            expected=expected,
            unit=say.unit,
            remedy=remedy,
            pinned=len(trial.hosts) == 1,
        )
