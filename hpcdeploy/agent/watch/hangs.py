"""Tells a hang and a slow rank from a job that is only quiet, by comparing its ranks.

It errs towards `running`: a job hangs only if no rank moves at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from hpcdeploy.agent.schedulers.interface import Cause
from hpcdeploy.base.durations import spoken
from hpcdeploy.base.hostlist import brief, fold

# Without --stall, a job that has been silent for this long is looked at.
QUIET_SECONDS = 300
# For a checkpoint, a compile or an evaluation that shows no sign of life, as on a slow disk.
PATIENCE_SECONDS = 1800
# A slow rank waits for this much less of its time than the others do.
_SLOW_BY = 0.35
_GROUPS_SHOWN = 3
_RESTART = "Cancel it, or submit with --requeue and --stall to have it restarted."


@dataclass(frozen=True)
class Seen:
    """One rank, over some seconds."""

    rank: int
    host: str
    # Of its main thread, as ps has it.
    state: str = "S"
    # The number of ranks, or 0.
    world: int = 0
    has_gpus: bool = False
    # It uses a CPU. So does a rank that waits in NCCL.
    computes: bool = False
    # Its stack changes, it reads or writes, or its child processes work.
    moves: bool = False
    # If it mostly waits: whether it gets from one wait to the next.
    advances: bool = False
    # As `places.Doing`.
    doing: str = "other"
    long_work: bool = False
    # The share of each half of the time in which it waited for other ranks.
    waiting: list[float] = field(default_factory=list)
    # As `train.py:88`.
    where: str | None = None
    function: str = ""
    # Whether that line is its data loader's worker's.
    in_worker: bool = False
    stack: list[str] = field(default_factory=list)
    # Why it has no stack.
    unread: str = ""

    @property
    def waits(self) -> bool:
        return self.doing in ("collective", "device") and self.state != "T"

    @property
    def works(self) -> bool:
        return self.moves or (self.computes and not self.waits)

    @property
    def place(self) -> str:
        if not self.where:
            return "at an unknown line"
        return f"at {self.where} in {self.function}{', in a data loader' * self.in_worker}"


def groups_of(ranks: Sequence[Seen]) -> list[list[Seen]]:
    """Ranks with the same stack. The likeliest culprits come first."""
    groups: dict[tuple[object, ...], list[Seen]] = {}
    for seen in sorted(ranks, key=lambda seen: seen.rank):
        groups.setdefault((seen.state == "T", *seen.stack), []).append(seen)
    return sorted(groups.values(), key=lambda g: (g[0].state != "T", g[0].waits, len(g), g[0].rank))


def _ranks(group: Sequence[Seen]) -> str:
    if len(group) == 1:
        return f"rank {group[0].rank} on {group[0].host}"
    numbers = fold(f"r{seen.rank}" for seen in group).strip("r[]")
    numbers = numbers if len(numbers) < 40 else f"{numbers[:40].rpartition(',')[0]},..."
    return f"ranks {numbers} on {brief({seen.host for seen in group})}"


def _blaming(cause: str, seen: Seen, because: str, remedy: str = "") -> Cause:
    return Cause(cause, because, remedy, seen.rank, seen.host, seen.where)


def _others(groups: Sequence[list[Seen]]) -> str:
    said = [
        f"{_ranks(group)} {'wait' if group[0].waits else 'stand'}{'s' * (len(group) == 1)} "
        f"{group[0].place}"
        for group in groups[:_GROUPS_SHOWN]
    ]
    return f", while {'; '.join(said)}" if said else ""


def _with_spinners(ranks: Sequence[Seen]) -> Sequence[Seen]:
    """On GPUs a rank may wait at any line. Most ranks then spin there, while the rest are idle."""
    if len(groups := groups_of(ranks)) < 2:
        return ranks
    most = max(groups, key=len)
    rest = [seen for group in groups if group is not most for seen in group]
    spin = all(one.has_gpus and one.computes and one.stack and not one.long_work for one in most)
    if spin and len(most) > len(rest) and not any(one.computes or one.waits for one in rest):
        return [*(replace(seen, doing="device") for seen in most), *rest]
    return ranks


def _slow(ranks: Sequence[Seen]) -> Cause | None:
    if len(ranks) < 2 or not all(seen.waiting for seen in ranks):
        return None
    last, *others = sorted(ranks, key=lambda seen: sum(seen.waiting))
    gaps = [median(seen.waiting[half] for seen in others) - last.waiting[half] for half in (0, 1)]
    is_alone = sum(others[0].waiting) - sum(last.waiting) >= _SLOW_BY
    if min(gaps) < _SLOW_BY or not is_alone or not all(seen.advances for seen in others):
        return None
    share = median(sum(seen.waiting) / 2 for seen in others)
    because = (
        f"{_ranks([last])} is steadily last, and the others wait for {share:.0%} of their time. "
        f"It is mostly {last.place}"
    )
    return _blaming("slow-rank", last, because, "Look at its share of the work, and at its host.")


def _ended(ranks: Sequence[Seen], hosts: Sequence[str]) -> Cause | None:
    """A rank that has left, while the others wait for it."""
    world = max(seen.world for seen in ranks)
    missing = sorted(set(range(world)) - {seen.rank for seen in ranks})
    if not missing or not all(seen.waits for seen in ranks):
        return None
    rank = missing[0]
    each = max(world // len(hosts), 1)
    neighbours = [seen.host for seen in ranks if seen.rank // each == rank // each]
    empty = [host for host in hosts if host not in {seen.host for seen in ranks}]
    host = next(iter([*neighbours, *empty]), None)
    because = f"rank {rank}{f' on {host}' if host else ''} has ended{_others(groups_of(ranks))}"
    return Cause("hang", because, "Every rank has to make the same collective calls.", rank, host)


def judge(ranks: Sequence[Seen], hosts: Sequence[str], silent: float, stall: int | None) -> Cause:
    """`silent` is the seconds since the job's last output."""
    if not ranks:
        return Cause("running", "none of its ranks was found", "")
    ranks = _with_spinners(ranks)
    if slow := _slow(ranks):
        return slow
    groups = groups_of(ranks)
    first = groups[0][0]
    quiet = f"It has printed nothing for {spoken(silent)}." if silent >= 60 else ""
    if unread := next((seen.unread for seen in ranks if seen.unread), ""):
        quiet = f"{quiet} Not every rank's stack could be read: {unread.rstrip('.')}.".strip()
    if working := [seen for seen in ranks if seen.works]:
        waiting = [seen for seen in ranks if seen.waits and not seen.works]
        if not waiting or len(working) + len(waiting) < len(ranks):
            return Cause("running", "", quiet)
        verb = "is" if len(working) == 1 else "are"
        because = f"{_ranks(working)} {verb} at work {working[0].place}"
        return Cause("running", because + _others(groups_of(waiting)), quiet)
    slow_work = (
        seen for seen in ranks if seen.state == "D" or (seen.long_work and seen.state != "T")
    )
    patient = next((seen for seen in slow_work if seen.doing != "collective"), None)
    if patient and silent < max(PATIENCE_SECONDS, stall or 0):
        because = f"{_ranks([patient])} has not moved {patient.place}, which may take long"
        return Cause("running", because, quiet)
    if ended := _ended(ranks, hosts):
        return ended
    some_wait = any(seen.waits for seen in ranks)
    is_overdue = silent >= (stall or QUIET_SECONDS) and bool(stall or some_wait)
    if len(groups) == 1 or not (some_wait or first.state == "T"):
        # With nobody waiting for another, only time tells a hang from a pause.
        because = f"nothing moves{_others(groups).replace(', while', ':', 1)}"
        if not is_overdue:
            return Cause("running", because, quiet)
        if len(ranks) == 1:
            return _blaming("hang", first, because, _RESTART)
        return Cause("hang", because, _RESTART, where=first.where)
    suspects = groups[0]
    verb = "is" if len(suspects) == 1 else "are"
    how = "stopped by a signal" if first.state == "T" else "stuck"
    because = f"{_ranks(suspects)} {verb} {how} {first.place}{_others(groups[1:])}"
    remedy = "The ranks are in different collective calls. " if first.doing == "collective" else ""
    return _blaming("hang", first, because, (remedy if first.waits else "") + _RESTART)


def stacks_text(ranks: Sequence[Seen]) -> str:
    lines = []
    for group in groups_of(ranks):
        lines += [
            f"{_ranks(group)}:",
            *(f"  {frame}" for frame in group[0].stack or [group[0].unread]),
        ]
    return "\n".join(lines) + "\n"
