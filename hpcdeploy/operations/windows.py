"""Maintenance windows: `node drain --at T --for DURATION`, and `node drain --cancel`."""

import math
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from hpcdeploy.agent.healing.questions import Overview
from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.schedulers import slurm_reservations as reservations
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.agent.schedulers.slurm_reservations import Window
from hpcdeploy.base.hostlist import expand, fold
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.maintenance import away
from hpcdeploy.operations.selection import duration, moment
from hpcdeploy.spec.cluster import Cluster

_YEAR = 365 * 86400
# So long ago still counts as now.
_LATE_SECONDS = 60


@dataclass(frozen=True)
class Maintenance:
    hosts: list[str]
    start: str
    end: str
    reason: str


def described(window: Window) -> Maintenance:
    return Maintenance(
        hosts=list(expand(window.nodes)),
        start=timestamp(window.start),
        end=timestamp(window.end),
        reason=window.reason,
    )


def _usage(flag: str, message: str, remedy: str) -> BadInput:
    return BadInput(Problem("usage", message, remedy, path=flag))


def _overview(cluster: Cluster) -> Overview:
    if cluster.scheduler != "slurm":
        message = "A maintenance window needs Slurm."
        raise BadInput(Problem("usage", message, "Use `node drain` when the time comes."))
    if not (overview := away.read_overview(cluster)).now:
        message = "The controller does not say which maintenance windows there are."
        raise Failure(Problem("drain", message, "`status` says why."))
    return overview


def new(
    cluster: Cluster, nodes: Collection[str], at: str | None, length: str | None, reason: str
) -> Window:
    if not length:
        raise _usage("--for", "A maintenance window needs a length.", "Give one, as --for 4h.")
    seconds = duration("--for", length, 0)
    if not 60 <= seconds <= _YEAR:
        raise _usage("--for", f"{length} is out of range.", "Give from 1m to 365d.")
    now = _overview(cluster).now
    start = _start(at or "now", now)
    if not now - _LATE_SECONDS <= start <= now + _YEAR:
        message = f"{timestamp(min(start, 2**37))} is not within the year to come."
        raise _usage(
            "--at", message, f"It is {timestamp(now)} now. With no offset, a time is in UTC."
        )
    name = reservations.window_name(secrets.randbelow(2**24), reason)
    start = math.floor(start)
    return Window(name, fold(nodes), start, start + seconds)


def _start(at: str, now: float) -> float:
    if at == "now":
        return now
    if re.match(r"\d{4}-\d\d-\d\d", at):
        return moment("--at", at)
    # A clock form such as 18:00 would be taken for 18 minutes.
    if re.fullmatch(r"(now)?\+?\d[\d.]* ?[a-z][\w. ]*", at):
        return now + duration("--at", at.removeprefix("now").removeprefix("+"), 0)
    remedy = "Write it as 2030-06-01T08:00+02:00, or as 3h for three hours from now."
    raise _usage("--at", f"{at!r} is no date, and no time from now.", remedy)


def to_cancel(cluster: Cluster, nodes: Collection[str]) -> list[Window]:
    """A reservation that someone made with scontrol is left to them."""
    windows = [
        window
        for window in _overview(cluster).windows
        if window.is_ours and any(name in nodes for name in expand(window.nodes))
    ]
    if not windows:
        message = f"`node drain` has made no maintenance window for {fold(nodes)}."
        raise _usage("--cancel", message, "`status` lists the windows. `node resume` ends a drain.")
    return windows


def endless_jobs(cluster: Cluster, nodes: Mapping[str, Node]) -> Iterator[Problem]:
    """Slurm starts only jobs that are sure to end before the window."""
    used = {name for node in nodes.values() for name in node.partitions}
    unlimited = [
        name
        for name, partition in cluster.partitions.items()
        if name in used and (partition.max_time or math.inf) > _YEAR
    ]
    if unlimited:
        message = f"From now on, a job with no time limit does not start on {fold(nodes)}."
        remedy = f"Tell the users of {', '.join(unlimited)} to give --time."
        yield Problem("no-time-limit", message, remedy, "warning")
