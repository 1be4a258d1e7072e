"""IMEX runs on a host of an NVLink domain, and jobs can have a channel."""

from __future__ import annotations

import re
from typing import NamedTuple

from hpcdeploy.agent.health.expected import Expected
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, failed, not_judged, passed
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.probe.command import Run

STATE = Run(
    'echo "service $(systemctl is-active nvidia-imex)"\n'
    "[ ! -d /dev/nvidia-caps-imex-channels ] || echo 'has channels'\n"
    "timeout 30 nvidia-imex-ctl -N 2>&1 || true",
    seconds=40,
)
REMEDY = "Run `systemctl restart nvidia-imex`, and look at /var/log/nvidia-imex.log."


class Peer(NamedTuple):
    address: str
    # Such as READY, UNAVAILABLE or VERSION_MISMATCH.
    state: str
    # Older releases do not mark the host itself.
    is_here: bool


def read_peers(text: str) -> list[Peer]:
    rows = re.findall(r"(?m)^Node #\d+\s+([-*]) (\S+)[ *]+- ([A-Z_]+)", text)
    return [Peer(address, state, mark == "*") for mark, address, state in rows]


def _asks(expected: Expected) -> dict[str, Run]:
    return {"gpu.imex": STATE} if expected.imex else {}


@node_check(
    "gpu.imex",
    "On a host of an NVLink domain, IMEX is ready, and there is a channel for jobs",
    asks=_asks,
    harm=Harm.BREAKS_JOBS,
    cure=Cure.REBOOT,
)
def imex(node: Subject) -> Result:
    assert node.expected.imex
    text = node.output("gpu.imex").out
    if not text.startswith("service active\n"):
        return failed("IMEX is not running, so NCCL fails across the rack.", remedy=REMEDY)
    if node.expected.imex.needs_channel and "has channels\n" not in text:
        remedy = "Load the driver with NVreg_CreateImexChannel0=1, or restart nvidia-imex."
        return failed("There is no IMEX channel, so NCCL fails across the rack.", remedy=remedy)
    if not (peers := read_peers(text)):
        remedy = "Set IMEX_CMD_ENABLED=1 in /etc/nvidia-imex/config.cfg."
        return not_judged("IMEX runs, but `nvidia-imex-ctl -N` lists no host.", remedy=remedy)
    # A peer that is down is no fault of this host.
    own = [peer for peer in peers if peer.is_here] or peers
    if all(peer.state != "READY" for peer in own):
        return failed(f"IMEX is {own[0].state}, and not READY.", remedy=REMEDY)
    return passed("IMEX is ready.")
