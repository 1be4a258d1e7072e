"""Slurm's reservations: maintenance windows, and those that keep jobs off a node that is behind."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from urllib.parse import quote_plus, unquote_plus

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import expand, fold

LISTING = Run("SLURM_TIME_FORMAT=%s scontrol --oneliner show reservation", seconds=30)
_LISTED = re.compile(
    r"^ReservationName=(.*?) StartTime=(\d+) EndTime=(\d+) .*?Nodes=(\S*) .*?Flags=(\S*)", re.M
)
_BEHIND = "hpcdeploy-behind-"
# The name holds the reason, since a reservation has no comment before Slurm 23.02.
_OUR_WINDOW = re.compile(r"hpcdeploy-[0-9a-f]{6}-(.*)")


@dataclass(frozen=True)
class Window:
    """Any reservation with the flag MAINT, whoever made it."""

    name: str
    # Folded.
    nodes: str
    start: float
    end: float

    @property
    def is_ours(self) -> bool:
        return bool(_OUR_WINDOW.fullmatch(self.name))

    @property
    def reason(self) -> str:
        ours = _OUR_WINDOW.fullmatch(self.name)
        return unquote_plus(ours[1]) if ours else self.name


def read_windows(output: str) -> list[Window]:
    """The earliest first."""
    windows = [
        Window(name, nodes, float(start), float(end))
        for name, start, end, nodes, flags in _LISTED.findall(output)
        if "MAINT" in flags.split(",") and nodes not in ("", "(null)")
    ]
    return sorted(windows, key=lambda window: window.start)


def open_at(windows: Iterable[Window], now: float) -> dict[str, Window]:
    """By node."""
    return {
        name: one for one in windows if one.start <= now < one.end for name in expand(one.nodes)
    }


def read_behind(output: str) -> set[str]:
    names = (name for name, *_ in _LISTED.findall(output))
    return {name.removeprefix(_BEHIND) for name in names if name.startswith(_BEHIND)}


def window_name(number: int, reason: str) -> str:
    return f"hpcdeploy-{number:06x}-{quote_plus(reason)}"


def _scontrol(verb: str, name: str, *fields: str) -> Run:
    return Run(shlex.join(["scontrol", verb, f"ReservationName={name}", *fields]), seconds=30)


def open_window(window: Window) -> Run:
    """Without IGNORE_JOBS, Slurm refuses it if a running job may last into it."""
    # `uts` takes seconds since the epoch, and so needs no time zone.
    times = (f"StartTime=uts{window.start:.0f}", f"EndTime=uts{window.end:.0f}")
    fields = (f"Nodes={window.nodes}", "Users=root", "Flags=MAINT,IGNORE_JOBS")
    return _scontrol("create", window.name, *times, *fields)


def leave_window(window: Window, nodes: Collection[str]) -> Run:
    if others := [name for name in expand(window.nodes) if name not in nodes]:
        return _scontrol("update", window.name, f"Nodes={fold(others)}")
    return _scontrol("delete", window.name)


def keep_jobs_off(node: str) -> Run:
    """Unlike a drain, it outlasts `State=RESUME`.

    It is no MAINT, whose mark would hide whether the node answers.
    """
    times = ("StartTime=now", "Duration=UNLIMITED")
    fields = (f"Nodes={node}", "Users=root", "Flags=OVERLAP,IGNORE_JOBS,STATIC_ALLOC")
    return _scontrol("create", _BEHIND + node, *times, *fields)


def let_jobs_on(node: str) -> Run:
    return _scontrol("delete", _BEHIND + node)
