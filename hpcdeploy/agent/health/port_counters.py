"""Errors and lost links on RDMA ports."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Mapping
from pathlib import Path

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run

# perfquery is for adapters whose driver shows no counters in sysfs.
COUNTERS = Run(
    r"""echo "uptime $(cut -d. -f1 /proc/uptime)"
if grep -sH . /sys/class/infiniband/*/ports/*/counters/symbol_error; then
  grep -sH . /sys/class/infiniband/*/ports/*/counters/link_downed \
    /sys/class/infiniband/*/ports/*/counters/port_rcv_errors || true
else for adapter in $(ibstat -l 2>/dev/null); do
  perfquery -C "$adapter" 2>/dev/null | sed "s|^|$adapter |"
done; fi"""
)
_KINDS = {
    "symbol_error": "errors",
    "port_rcv_errors": "errors",
    "link_downed": "flaps",
    "SymbolErrorCounter": "errors",
    "PortRcvErrors": "errors",
    "LinkDownedCounter": "flaps",
}
# The bit error rate of 1e-12 that InfiniBand allows gives some 120 an hour on a slow link.
ERRORS_AN_HOUR = 120
# The counters have 16 bits, so a long uptime cannot excuse more than this.
_MOST_ERRORS = 10_000
_MOST_FLAPS = 2
_HOUR = 3600
REMEDY = "Reseat or replace the cable, then clear the counters with `perfquery -R`."

# By adapter and kind, as `mlx5_0 errors`.
Counts = dict[str, int]


def read_counts(output: Output) -> Counts:
    counts: Counts = {}
    pattern = r"(?m)^(?:/sys/class/infiniband/(\S+?)/ports/\d+/counters/|(\S+) )(\w+):\.*(\d+)$"
    for in_sysfs, queried, name, number in re.findall(pattern, output.out):
        if name in _KINDS:
            key = f"{in_sysfs or queried} {_KINDS[name]}"
            counts[key] = counts.get(key, 0) + int(number)
    return counts


def growth(before: Mapping[str, int], after: Mapping[str, int]) -> Counts:
    return {key: max(count - before.get(key, count), 0) for key, count in after.items()}


def judge(check: str, counts: Counts, hours: float, flaps: int, when: str) -> Result | None:
    """`flaps` is the most that pass."""
    limits = {"errors": min(ERRORS_AN_HOUR * max(hours, 1), _MOST_ERRORS), "flaps": flaps}
    faults = []
    for key, count in counts.items():
        adapter, kind = key.split()
        if count > limits[kind]:
            what = f"has {count} errors" if kind == "errors" else f"lost its link {count} times"
            faults.append(f"{adapter} {what}")
    if faults:
        return Result(check, "fail", (), f"{'; '.join(faults)} {when}.", remedy=REMEDY)
    return Result(check, "pass", (), f"No port has many errors {when}.") if counts else None


def since_boot(output: Output) -> Result | None:
    """A switch that restarts takes a link down too, so one flap a week is allowed."""
    uptime = re.match(r"uptime (\d+)", output.out)
    hours = int(uptime[1]) / _HOUR if uptime else 1
    flaps = _MOST_FLAPS + int(hours / 168)
    return judge("net.rdma.errors", read_counts(output), hours, flaps, "since the last reset")


def lately(memory: str, output: Output) -> Result | None:
    """In the last hour or two. `memory` is a file with two earlier readings."""
    counts = read_counts(output)
    now = time.time()
    readings: list[tuple[float, Counts]] = [(now, counts)]
    with contextlib.suppress(OSError, ValueError):
        readings = json.loads(Path(memory).read_bytes())
    if now - readings[-1][0] > _HOUR:
        readings = [readings[-1], (now, counts)]
    with contextlib.suppress(OSError):
        Path(memory).write_text(json.dumps(readings))
    return judge("net.rdma.errors", growth(readings[0][1], counts), 2, _MOST_FLAPS, "in two hours")
