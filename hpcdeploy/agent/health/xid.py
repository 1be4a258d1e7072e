"""The errors that the NVIDIA driver has written to the kernel's log."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hpcdeploy.agent.health.result import Result, Status
from hpcdeploy.agent.health.xid_codes import REMEDIES, XIDS, Action
from hpcdeploy.agent.probe.command import Output, Run

_FATAL = re.compile(r"(?<![\w-])Fatal\b")


def recent(seconds: int) -> Run:
    return Run(
        f"log=$(dmesg); since=$(($(cut -d. -f1 /proc/uptime) - {seconds}))\n"
        """printf '%s\\n' "$log" | awk -F '[][]' -v since=$since """
        """'/Xid \\(/ && ($2 !~ /^[ 0-9.]+$/ || $2 + 0 >= since)'"""
    )


class XidEvent(NamedTuple):
    bus: str
    code: int
    # Xid for a GPU, and SXid for an NVSwitch.
    kind: str
    action: Action
    meaning: str


def read_events(log: str) -> Iterator[XidEvent]:
    lines = re.findall(r"\b(S?Xid) \((?:PCI:)?([0-9a-fA-F:]+)[^)]*\): (\d+)(.*)", log)
    for kind, bus, number, text in lines:
        code = int(number)
        action, meaning = XIDS.get(code, ("watch", "not in the catalogue"))
        if kind == "SXid":
            # A further line of the same error has neither word.
            action = "reboot" if _FATAL.search(text) else "watch" if "fatal" in text else "none"
            meaning = "an NVSwitch error"
        elif code == 154:
            asked = text.rpartition(" to ")[2]
            action = "reboot" if "Reboot" in asked else "reset" if "Reset" in asked else "none"
        elif action == "by_text":
            action = "reset" if _FATAL.search(text) else "watch"
        yield XidEvent(bus.lower(), code, kind, action, meaning)


def xid(output: Output) -> Result:
    if output.code:
        return Result(
            "gpu.xid",
            "skip",
            (),
            f"The kernel's log cannot be read: {output.gist()}.",
            remedy="Use root.",
        )
    counts = Counter(event for event in read_events(output.out) if event.action != "none")
    if not counts:
        return Result("gpu.xid", "pass", (), "No recent Xid points at the hardware.")
    order = sorted(counts, key=lambda event: (list(REMEDIES).index(event.action), event))
    message = "; ".join(
        f"{event.kind} {event.code} on {event.bus} ({event.meaning}, {counts[event]}x)"
        for event in order[:4]
    )
    worst = order[0].action
    status: Status = "warn" if worst == "watch" else "fail"
    return Result("gpu.xid", status, (), f"{message}.", remedy=REMEDIES[worst])
