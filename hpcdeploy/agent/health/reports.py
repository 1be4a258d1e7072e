"""How a node tells the controller what its health check found: in its `Extra` field in Slurm.

Only the controller drains and resumes. Nodes that decided for themselves would all see the brake
off at the same moment.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from hpcdeploy.agent.health.policy import may_drain, one_line
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.agent.schedulers.slurm_listing import long_format, rows

# A node in service fails a check.
FAILS = "fails"
# A node that is out of service was tested again.
STILL_FAILS = "still-fails"
PASSES = "passes"
# From the controller: the node fails, and the brake keeps it in service.
HELD = "held"
# From the controller: the node is to reboot.
REBOOT = "reboot"
_MARK = "hpcdeploy:"
_REPORT = re.compile(rf"(.*?) ?{_MARK}(\S+) ?(\S*) ?(.*)", re.DOTALL)


class NodeReport(NamedTuple):
    kind: str = ""
    check: str = ""
    message: str = ""


NONE = NodeReport()


class ExtraField(NamedTuple):
    # What the site keeps in the field. It stays.
    foreign: str = ""
    report: NodeReport = NONE


def listing(node: str | None = None) -> Run:
    chosen = f" --nodes {shlex.quote(node)}" if node else ""
    fields = long_format("NodeList", "Extra")
    return Run(f"sinfo --all --noheader --Node{chosen} --Format '{fields}'", seconds=10)


def read(output: str) -> dict[str, ExtraField]:
    found = {}
    for name, text in rows(output, 2):
        if parts := _REPORT.fullmatch(text):
            found[name] = ExtraField(parts[1], NodeReport(parts[2], parts[3], parts[4]))
        else:
            found[name] = ExtraField("" if text == "(null)" else text)
    return found


def writing(node: str, extra: ExtraField) -> Run:
    ours = one_line(_MARK + " ".join(extra.report)) if extra.report.kind else ""
    text = f"{extra.foreign} {ours}".strip()
    return Run(shlex.join(["scontrol", "update", f"NodeName={node}", f"Extra={text}"]), seconds=10)


def held(extras: Mapping[str, ExtraField], nodes: Mapping[str, Node]) -> dict[str, NodeReport]:
    """The reports of nodes that fail, and are still in service."""
    return {
        name: extra.report
        for name, extra in extras.items()
        if extra.report.kind == HELD and name in nodes and may_drain(nodes[name])
    }
