"""Finds the bad hosts from tests that each take two or more, in a number of rounds that grows with
log n at most.

Hosts that a chain of passing pairs connects form a side. A healthy cluster is one side, a bad host
is a side of its own, and a bad link between switches leaves two sides that are each healthy within.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

Pair = tuple[str, str]
Team = tuple[str, ...]


@dataclass(frozen=True)
class Measurement:
    hosts: Team
    # More is better. 0 says that the test failed outright, and `note` then says how.
    value: float
    note: str = ""
    # Further figures by name.
    detail: dict[str, float] = field(default_factory=dict)


@dataclass
class Pool:
    """Hosts that should be equally fast, and the trials of a search among them."""

    hosts: list[str]
    trials: list[Measurement]


@dataclass
class Pools:
    pools: list[Pool]
    # The hosts that were not tested, with the reason.
    taken: dict[str, str]


T = TypeVar("T", bound=Measurement)
# The lowest value that passes, which may depend on all that has been measured so far.
Floor = Callable[[Sequence[Measurement]], float]


def passes(trial: Measurement, floor: float) -> bool:
    return trial.value > 0 and trial.value >= floor


def best_by_host(trials: Iterable[T]) -> dict[str, T]:
    best: dict[str, T] = {}
    for trial in trials:
        best |= {
            host: trial
            for host in trial.hosts
            if host not in best or trial.value >= best[host].value
        }
    return best


def typical(trials: Sequence[Measurement]) -> float:
    """What a healthy pair achieves: the upper quartile of the hosts' best, as a bad host spoils its
    partners too.
    """
    values = sorted(trial.value for trial in best_by_host(trials).values() if trial.value)
    return values[len(values) * 3 // 4] if values else 0


def sides(hosts: Sequence[str], trials: Iterable[Measurement], floor: float) -> list[list[str]]:
    """The largest comes first, and is taken for the healthy one."""
    leader = {host: host for host in hosts}

    def find(host: str) -> str:
        while leader[host] != host:
            leader[host] = host = leader[leader[host]]
        return host

    for trial in trials:
        if passes(trial, floor) and all(host in leader for host in trial.hosts):
            leader[find(trial.hosts[0])] = find(trial.hosts[1])
    members: dict[str, list[str]] = {}
    for host in hosts:
        members.setdefault(find(host), []).append(host)
    return sorted(members.values(), key=len, reverse=True)


def round_limit(hosts: int) -> int:
    return max(math.ceil(math.log2(hosts)), 8) + 4


def search(
    hosts: Sequence[str],
    measure: Callable[[list[Pair]], Iterable[T]],
    floor: Floor,
    relative: bool = False,
    lost: Container[str] = (),
) -> list[T]:
    """Calls `measure` once a round, with disjoint pairs. It may put hosts that can no longer be
    tested in `lost`.

    Neighbours go first, which connects a healthy cluster in two rounds. With a `relative` floor a
    third round pairs distant hosts, since a slow pair shows only beside a fast one.
    """
    size = len(hosts)
    half = math.ceil(len(hosts) / 2)
    ring = [(hosts[i], hosts[(i + 1) % size]) for i in range(size - (size % 2 or size == 2))]
    across = list(zip(hosts, hosts[half:], strict=False)) if relative and size > 2 else []
    opening = [pairs for pairs in (ring[::2], ring[1::2], across) if pairs]
    trials: list[T] = []
    fruitless = 0
    for number in range(round_limit(size) if size > 1 else 0):
        found = sides([host for host in hosts if host not in lost], trials, floor(trials))
        if number < len(opening):
            trials += measure(
                [pair for pair in opening[number] if not any(host in lost for host in pair)]
            )
            continue
        pairs = _retests(found, trials, floor(trials))
        alone = {side[0] for side in found if len(side) == 1}
        # Suspects are tried with each other in case they share a healthy switch, but not in every
        # combination.
        fruitless = fruitless + 1 if all(set(pair) <= alone for pair in pairs) else 0
        if not pairs or fruitless > (2 if len(found[0]) > 1 else 5):
            break
        trials += measure(pairs)
    return trials


def _retests(found: list[list[str]], trials: Sequence[Measurement], floor: float) -> list[Pair]:
    """Pairs that join sides which have not yet failed together often enough.

    Each side meets the largest first.
    """
    side_of = {host: index for index, side in enumerate(found) for host in side}
    doubt: Counter[frozenset[int | None]] = Counter()
    failures: Counter[str] = Counter()
    for trial in trials:
        if not passes(trial, floor):
            # A low figure may be chance, and counts for half of an outright failure.
            doubt[frozenset(map(side_of.get, trial.hosts))] += 1 if trial.value else 2
            failures.update(trial.hosts)
    # The host to take next comes last: the one that has been in the fewest failures.
    free = {
        index: sorted(side, key=failures.__getitem__, reverse=True)
        for index, side in enumerate(found)
    }
    pairs = []
    # Large sides choose first. Joining those gives the most known-good partners for the next round.
    for small in range(1, len(found)):
        own = free[small]
        spent = []
        for large, others in free.items():
            if not own or large == small:
                break
            needed = (2 if len(found[large]) == 1 else 4) - doubt[frozenset((small, large))]
            while own and others and needed > 0:
                pairs.append((others.pop(), own.pop()))
                needed -= 2
            if not others:
                spent.append(large)
        for index in spent:
            del free[index]
    return pairs


def bisect(team: Team, measure: Callable[[list[Team]], Iterable[T]], floor: float) -> list[T]:
    """For a team that fails though its pairs pass.

    Each round tests both halves of every set that failed.
    """
    trials: list[T] = []
    failing = [team]
    while halves := [
        part for t in failing if len(t) > 3 for part in (t[: len(t) // 2], t[len(t) // 2 :])
    ]:
        latest = list(measure(halves))
        trials += latest
        failing = [trial.hosts for trial in latest if not passes(trial, floor)]
    return trials


def smallest_failing(trials: Sequence[T], floor: float) -> list[T]:
    failed = [trial for trial in trials if not passes(trial, floor)]
    return [
        trial
        for trial in failed
        if not any(set(other.hosts) < set(trial.hosts) for other in failed)
    ]
