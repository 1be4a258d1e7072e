"""Who may drain and resume a node, and the brake.

A node's reason in the scheduler says who took it out of service. No record can then go stale, and
an admin takes a node over by giving it another reason.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from hpcdeploy.agent.schedulers.interface import Node

APPLY = "hpcdeploy apply is changing it"
REBOOT = "hpcdeploy is rebooting it"
UPDATE = "hpcdeploy is updating it"
CRASHED = "Node unexpectedly rebooted"
# What Slurm writes when it has lost sight of a node. Nobody chose these.
_AUTOMATIC = ("Not responding", CRASHED, "ResumeTimeout reached")
_OFFENDER = "repeat offender"
_MARK = " (hpcdeploy): "
# The second form is what release 0.1.0 left on nodes.
_FAULT = re.compile(r"(\w+\.[\w.]+) \(hpcdeploy\): (.*)|hpcdeploy: (\w+\.[\w.]+): (.*)")

# Those that a node can repeat on its own.
_LOCAL_CHECKS = (
    *(
        "host.disk",
        "storage.mounted",
        "net.mtu.link",
        "net.rdma",
        "net.rdma.errors",
        "scheduler.nodes",
    ),
    *("gpu.count", "gpu.driver", "gpu.xid", "gpu.ecc", "gpu.throttle", "gpu.pcie", "gpu.nvlink"),
)


class Fault(NamedTuple):
    check: str
    message: str


def one_line(text: str) -> str:
    """Without double quotes, which scontrol would take for its own."""
    return " ".join(text.split()).replace('"', "'")[:240]


def reason(topic: str, text: str) -> str:
    """The topic comes first, since `sinfo -R` shows only 20 characters."""
    return one_line(f"{topic}{_MARK}{text}")


def offender_reason(text: str) -> str:
    return reason(_OFFENDER, text)


def is_offender(node: Node) -> bool:
    return node.reason.startswith(_OFFENDER + _MARK)


def fault_of(node: Node) -> Fault | None:
    """The failed check that hpcdeploy drained the node for."""
    found = _FAULT.fullmatch(node.reason)
    return Fault(found[1] or found[3], found[2] or found[4] or "") if found else None


def awaits_retest(node: Node) -> bool:
    """Whether the node returns by itself once its own checks pass."""
    fault = fault_of(node)
    if not fault:
        return node.reason == CRASHED
    # A rail that is up, and was found slow, takes a second host to test.
    needs_a_peer = fault.message.startswith("RDMA writes")
    return (fault.check in _LOCAL_CHECKS and not needs_a_peer) or fault.check.startswith("site.")


def is_an_admins(text: str) -> bool:
    """Whether nothing will resume or drain again a node that has this reason."""
    others = ("", "none", APPLY, REBOOT, UPDATE, *_AUTOMATIC)
    return text not in others and _MARK not in text and not _FAULT.fullmatch(text)


def may_drain(node: Node) -> bool:
    """Whether no reason would be lost by it."""
    return not node.reason or node.reason in _AUTOMATIC


def room(nodes: Iterable[Node], max_out: int) -> int:
    """How many more nodes may be drained with no person behind it. At 0 the brake is on."""
    return max(max_out - sum(1 for node in nodes if fault_of(node) or is_offender(node)), 0)
