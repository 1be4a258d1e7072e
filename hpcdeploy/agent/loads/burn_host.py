"""Keeps every CPU and much of the RAM busy, and checks every result.

Usage: burn_host.py SECONDS SHARE, where SHARE is that of the free memory.
"""

from __future__ import annotations

import hashlib
import json
import multiprocessing
import os
import random
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

BLOCK = 2**22
PATTERN = random.Random(0).randbytes(BLOCK + 256)
# Each pass shifts the pattern, so that every cell takes both values.
DIGESTS = [hashlib.sha512(PATTERN[shift : shift + BLOCK]).digest() for shift in range(16)]


def bytes_in(meminfo: Path, *names: str) -> int:
    rows = re.findall(r"(\S+):\s+(\d+) kB", meminfo.read_text())
    return sum(int(size) for name, size in rows if name in names) * 1024


def free_bytes(root: Path = Path("/")) -> int:
    """On the NUMA nodes that have CPUs. On Grace, the kernel counts the GPUs' memory as RAM too."""
    available = bytes_in(root / "proc/meminfo", "MemAvailable")
    beside_cpus = [
        bytes_in(node / "meminfo", "MemFree", "Active(file)", "Inactive(file)")
        for node in root.glob("sys/devices/system/node/node[0-9]*")
        if (node / "cpulist").read_text().strip()
    ]
    return min(available, sum(beside_cpus)) if beside_cpus else available


def burn(blocks: int, deadline: float, cpu: int) -> tuple[int, bool]:
    """The bytes that this CPU checked, and whether all were right."""
    os.sched_setaffinity(0, [cpu])
    held: dict[int, tuple[int, bytes]] = {}
    step = checked = 0
    right = True
    while time.monotonic() < deadline or not checked:
        place = step % blocks
        shift = (place + step // blocks) % len(DIGESTS)
        earlier = [held[place]] if place in held else []
        held[place] = (shift, PATTERN[shift : shift + BLOCK])
        for own, block in (*earlier, held[place], held[place // 2]):
            checked += BLOCK
            right &= hashlib.sha512(block).digest() == DIGESTS[own]
        step += 1
    return checked, right


def main(seconds: float, share: float) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    blocks = max(int(free_bytes() * share) // len(cpus) // BLOCK, 2)
    # Processes, because threads would copy one at a time, under Python's lock.
    with ProcessPoolExecutor(len(cpus), multiprocessing.get_context("fork")) as pool:
        outcomes = list(pool.map(partial(burn, blocks, time.monotonic() + seconds), cpus))
    checked = sum(size for size, _ in outcomes)
    wrong = [cpu for cpu, (_, right) in zip(cpus, outcomes) if not right]
    print(json.dumps({"cpus": len(cpus), "bytes": checked, "wrong": wrong}))


if __name__ == "__main__":
    main(float(sys.argv[1]), float(sys.argv[2]))
