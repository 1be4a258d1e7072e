"""Makes the switch's ports drop every frame above their MTU, as a real switch does. It runs as a
script, alone.

A Linux bridge lets four bytes more through, for a VLAN tag, so a port at 8996 would be no fault.
This loads a filter that asks the kernel for the port's MTU at each frame, and pins it where `tc`
can attach it.

Usage: ports.py PIN
"""

import ctypes
import os
import struct
import sys

# From <linux/bpf.h> and <linux/pkt_cls.h>.
_SYSCALL = {"x86_64": 321, "aarch64": 280}
_LOAD, _PIN, _CLASSIFIER, _CHECK_MTU, _DROP = 5, 6, 3, 163, 2
# Opcode, destination register, source register, offset, value.
_PROGRAM = [
    (0x62, 10, 0, -4, 0),  # u32 length = 0, which stands for the frame's own
    (0xB7, 2, 0, 0, 0),  # interface 0, which stands for the port
    (0xBF, 3, 10, 0, 0),
    (0x07, 3, 0, 0, -4),  # &length
    (0xB7, 4, 0, 0, 0),
    (0xB7, 5, 0, 0, 0),
    (0x85, 0, 0, 0, _CHECK_MTU),
    (0x15, 0, 0, 1, 0),  # it fits: return 0, which passes it on
    (0xB7, 0, 0, 0, _DROP),
    (0x95, 0, 0, 0, 0),
]


def _bpf(command: int, attributes: bytes) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    result: int = libc.syscall(_SYSCALL[os.uname().machine], command, attributes, len(attributes))
    if result < 0:
        sys.exit(os.strerror(ctypes.get_errno()))
    return result


def load(pin: str) -> None:
    words = b"".join(
        struct.pack("<BBhi", op, to | source << 4, at, value)
        for op, to, source, at, value in _PROGRAM
    )
    # The kernel offers this helper only to programs that name a licence compatible with its own.
    code, licence, path = map(ctypes.create_string_buffer, (words, b"Dual MIT/GPL", pin.encode()))
    program = _bpf(
        _LOAD,
        struct.pack("=IIQQ", _CLASSIFIER, len(_PROGRAM), *map(ctypes.addressof, (code, licence))),
    )
    _bpf(_PIN, struct.pack("=QII", ctypes.addressof(path), program, 0))


if __name__ == "__main__":
    load(sys.argv[1])
