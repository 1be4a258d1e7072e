"""What each Xid means and calls for, after NVIDIA's catalogue of October 2025."""

from __future__ import annotations

from typing import Literal

# `by_text` is for a line that says itself whether it is fatal, or what it asks for.
Action = Literal["none", "watch", "reset", "reboot", "inspect", "by_text"]

# Faults of the program that ran, and notices that come with another Xid.
_HARMLESS = (
    *(8, 11, 13, 14, 25, 31, 32, 37, 38, 39, 40, 41, 43, 44, 45, 60, 66, 67, 68, 69, 70, 71, 72),
    *(75, 76, 77, 82, 83, 84, 85, 86, 88, 89, 93, *range(96, 109), *range(126, 136), 137, 139),
    *(141, 152, 153),
)
XIDS: dict[int, tuple[Action, str]] = {
    **dict.fromkeys(_HARMLESS, ("none", "a program's own fault")),
    46: ("reset", "the GPU stopped processing"),
    48: ("reset", "a double-bit memory error"),
    54: ("inspect", "auxiliary power is missing"),
    62: ("reset", "the controller halted"),
    63: ("watch", "a row was marked for remapping"),
    64: ("reset", "a row could not be remapped"),
    74: ("reset", "an NVLink error"),
    79: ("reboot", "the GPU fell off the bus"),
    80: ("watch", "corrupt data was sent to the GPU"),
    92: ("watch", "many single-bit errors"),
    94: ("watch", "a contained memory error"),
    95: ("reset", "an uncontained memory error"),
    109: ("reset", "a context switch timed out"),
    110: ("reset", "a security fault"),
    119: ("reset", "the firmware timed out"),
    120: ("reset", "a firmware error"),
    121: ("watch", "a corrected error on the link to the CPU"),
    136: ("reset", "an NVLink could not be trained"),
    140: ("reset", "an unrecovered memory error"),
    143: ("reset", "the GPU did not initialise"),
    **dict.fromkeys(range(144, 151), ("by_text", "an NVLink error")),
    151: ("reboot", "a key could not be rotated"),
    154: ("by_text", "the driver asks for a recovery"),
    155: ("reset", "an NVLink went down"),
    156: ("reset", "a part of the GPU is to be retired"),
    157: ("inspect", "a bad part of the GPU could not be retired"),
    158: ("reset", "a fatal timeout"),
    160: ("watch", "a memory channel is to be retired"),
    161: ("watch", "a memory channel could not be retired"),
    167: ("reset", "a fatal PCIe timeout"),
    169: ("reset", "the security processor halted"),
    171: ("reset", "an uncorrectable error in DRAM"),
    172: ("reset", "an uncorrectable error in SRAM"),
    173: ("reset", "a fatal error on the link to the CPU"),
    175: ("reset", "an error in the memory system"),
}
# A reset leaves no line in the log by itself, and older drivers show no other sign of it.
WERE_RESET = "GPUs were reset"
REMEDIES: dict[Action, str] = {
    "reboot": "Reboot the host. If it comes back, replace the part.",
    "inspect": "Have the GPU and its power cables looked at.",
    "reset": f"Reboot, or run `nvidia-smi -r && echo {WERE_RESET} >/dev/kmsg`. "
    "If it comes back, replace the GPU.",
    "watch": "Watch the GPU, and look at `gpu.ecc` and `gpu.nvlink`.",
}
