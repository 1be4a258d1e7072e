"""The errors that the NVIDIA driver has written to the kernel's log."""

from __future__ import annotations

import re
from collections import Counter

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run

_SERIOUS = {
    48: "a double-bit memory error",
    54: "auxiliary power is missing",
    62: "the controller halted",
    64: "a row could not be remapped",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    95: "an uncontained memory error",
    119: "the firmware timed out",
    120: "a firmware error",
    140: "an unrecovered memory error",
    143: "the GPU did not initialise",
}
_WORTH_WATCHING = {
    63: "a row was marked for remapping",
    92: "many single-bit errors",
    94: "a contained memory error",
    109: "a context switch timed out",
    **dict.fromkeys((136, 144, 145, 149, 150), "an NVLink event"),
}
# Faults of the program that ran, and notices that come with another Xid.
_HARMLESS = (13, 31, 32, 43, 45, 69, 154)


def recent(seconds: int) -> Run:
    return Run(
        f"log=$(dmesg); since=$(($(cut -d. -f1 /proc/uptime) - {seconds}))\n"
        """printf '%s\\n' "$log" | awk -F '[][]' -v since=$since """
        """'/NVRM: Xid/ && ($2 !~ /^[ 0-9.]+$/ || $2 + 0 >= since)'"""
    )


def read_xids(log: str) -> Counter[tuple[str, int]]:
    """How often each code came from each PCI address."""
    found = re.findall(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)[^)]*\): (\d+)", log)
    return Counter((bus.lower(), int(code)) for bus, code in found)


def xid(output: Output) -> Result:
    if output.code:
        return Result(
            "gpu.xid",
            "skip",
            (),
            f"The kernel's log cannot be read: {output.gist()}.",
            remedy="Use root.",
        )
    counts = {key: times for key, times in read_xids(output.out).items() if key[1] not in _HARMLESS}
    if not counts:
        return Result("gpu.xid", "pass", (), "No recent Xid points at the hardware.")
    meanings = {**_SERIOUS, **_WORTH_WATCHING}
    order = sorted(counts, key=lambda key: (key[1] not in _SERIOUS, key))
    message = "; ".join(
        f"Xid {code} on {bus} ({meanings.get(code, 'not in the catalogue')}, {counts[bus, code]}x)"
        for bus, code in order[:4]
    )
    if order[0][1] in _SERIOUS:
        return Result(
            "gpu.xid",
            "fail",
            (),
            f"{message}.",
            remedy="Reboot the host. If it comes back, replace the GPU.",
        )
    return Result(
        "gpu.xid",
        "warn",
        (),
        f"{message}.",
        remedy="Watch the GPU, and look at `gpu.ecc` and `gpu.nvlink`.",
    )
