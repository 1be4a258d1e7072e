"""The health check that Slurm runs on each node: at intervals, and before and after each job.

It only reports. `healer`, on the controller, acts on the reports.
"""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from hpcdeploy.agent.health import policy, reports
from hpcdeploy.agent.health.local import Expected, findings
from hpcdeploy.agent.health.reports import ExtraField, NodeReport
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.agent.schedulers.slurm import Slurm, read_nodes

# Slurm also runs the check as slurmd starts, when mounts and the NVSwitch fabric may still be
# coming up.
GRACE_AFTER_BOOT = 120
# Longer than the controller takes between two looks at the reports.
_DECISION_SECONDS = 25
# Longer than a restart of slurmd takes.
_RESTART_SECONDS = 10
_SINCE_BOOT = 10**9


def report_of(node: Node, failure: Result | None, booting: bool) -> NodeReport:
    if policy.awaits_retest(node):
        if not node.parked or (failure and booting):
            return NodeReport()
        kind = reports.STILL_FAILS if failure else reports.PASSES
    elif failure and not booting and policy.may_drain(node):
        kind = reports.FAILS
    else:
        return NodeReport()
    return (
        NodeReport(kind, failure.id, policy.one_line(failure.message))
        if failure
        else NodeReport(kind)
    )


def xid_seconds(node: Node, report: NodeReport, interval: int) -> int:
    """An Xid that was acted on counts until the next boot, since time does not cure it.

    An old one must not drain a node that an admin has resumed.
    """
    fault = policy.fault_of(node)
    drained_for_it = fault is not None and fault.check == "gpu.xid"
    held = (report.kind, report.check) == (reports.HELD, "gpu.xid")
    return _SINCE_BOOT if drained_for_it or held else 2 * interval


def main(expected: Expected, interval: int, arguments: Sequence[str]) -> int:
    """Run by hand, without Slurm's variables, it only prints, and exits 1 on a failure."""
    name = os.environ.get("SLURMD_NODENAME")
    if not name:
        results = findings(expected, 2 * interval)
        for result in results:
            print(result.status.upper(), result.id, result.message)
        return int(_first_failure(results) is not None)
    occasion = arguments[0] if arguments else ""
    try:
        if occasion in ("before-job", "after-job"):
            is_out = _around_job(name, expected, interval)
            # Slurm then puts the job back in the queue.
            return int(is_out and occasion == "before-job")
        if occasion == "without-slurmd":
            _without_slurmd(name)
        else:
            _at_interval(name, expected, interval)
    except (TimeoutError, LookupError):
        # Without the controller there is nobody to tell, and a failed prolog would drain the node.
        pass
    return 0


def _first_failure(results: Sequence[Result]) -> Result | None:
    return next((result for result in results if result.status == "fail"), None)


def _node(name: str) -> Node:
    return read_nodes(Run(f"{Slurm.nodes.script} --nodes {name}", 10).answer().out)[name]


def _extra(name: str) -> ExtraField:
    return reports.read(reports.listing(name).answer().out)[name]


def _tell(name: str, extra: ExtraField, report: NodeReport) -> None:
    # Messages hold figures that change, and the controller need not hear of each.
    told = reports.FAILS if extra.report.kind == reports.HELD else extra.report.kind
    if (report.kind, report.check) != (told, extra.report.check):
        reports.writing(name, ExtraField(extra.foreign, report)).answer()


def _is_booting() -> bool:
    """By the start of process 1, which also holds in a container."""
    ticks = int(Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19])
    started = ticks / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started < GRACE_AFTER_BOOT


def _at_interval(name: str, expected: Expected, interval: int) -> None:
    node = _node(name)
    extra = _extra(name)
    if extra.report.kind == reports.REBOOT:
        # Cleared first, so that it reboots once.
        cleared = not reports.writing(name, ExtraField(extra.foreign)).answer().code
        if cleared and node.parked and policy.fault_of(node):
            subprocess.run(["systemctl", "reboot"], check=True)
        return
    failure = _first_failure(findings(expected, xid_seconds(node, extra.report, interval)))
    _tell(name, extra, report_of(node, failure, _is_booting()))


def _around_job(name: str, expected: Expected, interval: int) -> bool:
    """Whether the node fails and is out of service. A healthy node asks the controller nothing."""
    if not (failure := _first_failure(findings(expected, 2 * interval))):
        return False
    extra = _extra(name)
    report = report_of(_node(name), failure, booting=False)
    if report.kind == reports.FAILS:
        _tell(name, extra, report)
        deadline = time.monotonic() + _DECISION_SECONDS
        while _extra(name).report.kind == reports.FAILS and time.monotonic() < deadline:
            time.sleep(1)
    return _node(name).drained


def _without_slurmd(name: str) -> None:
    """A timer runs this, since a dead slurmd runs no health check."""
    time.sleep(_RESTART_SECONDS)
    if Run("systemctl is-active --quiet slurmd").answer().code:
        failure = Result("scheduler.nodes", "fail", (), "slurmd is not running.")
        _tell(name, _extra(name), report_of(_node(name), failure, _is_booting()))
