"""Errors and lost links on RDMA ports."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, failed, passed
from hpcdeploy.agent.health.traits import Harm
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
    """A counter that fell was cleared, and has counted from 0 since."""
    return {
        key: count - before.get(key, 0) if count >= before.get(key, 0) else count
        for key, count in after.items()
    }


def judge(counts: Counts, hours: float, flaps: int, when: str) -> Result | None:
    """`flaps` is the most that pass."""
    limits = {"errors": min(ERRORS_AN_HOUR * max(hours, 1), _MOST_ERRORS), "flaps": flaps}
    faults = []
    adapters = []
    for key, count in counts.items():
        adapter, kind = key.split()
        if count > limits[kind]:
            what = f"has {count} errors" if kind == "errors" else f"lost its link {count} times"
            faults.append(f"{adapter} {what}")
            adapters.append(adapter)
    if faults:
        message = f"{'; '.join(faults)} {when}."
        return failed(message, remedy=REMEDY, devices=dict.fromkeys(adapters))
    return passed(f"No port has many errors {when}.") if counts else None


@node_check(
    "net.rdma.errors",
    "Since the host last passed or booted, each port counts at most 120 errors an hour, and has "
    "gone down at most (2 + weeks) times",
    asks=lambda expected: {"net.rdma.errors": COUNTERS},
    harm=Harm.SLOWS_JOBS,
)
def errors(node: Subject) -> Result | None:
    output = node.output("net.rdma.errors")
    counts = read_counts(output)
    found = re.match(r"uptime (\d+)", output.out)
    uptime = int(found[1]) if found else _HOUR
    then, before = json.loads(node.had.get("net.rdma.errors") or "[0, {}]")
    if then > uptime:
        then, before = 0, {}
    grown = growth(before, counts)
    hours = (uptime - then) / _HOUR
    # A switch that restarts takes a link down too, so one flap a week is allowed.
    flaps = _MOST_FLAPS + int(hours / 168)
    result = judge(grown, hours, flaps, "lately" if then else "since the last reset")
    if result:
        # A reading is kept for two hours, so that a link that flaps slowly adds up.
        is_kept = then and hours < 2 and result.status == "pass"
        reading = [then, before] if is_kept else [uptime, {k: n for k, n in counts.items() if n}]
        node.has["net.rdma.errors"] = json.dumps(reading, separators=(",", ":"))
    return result
