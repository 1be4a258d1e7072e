"""Keeps every CPU and much of the RAM busy, and checks every result.

Usage: burn_host.py SECONDS SHARE, where SHARE is that of the free memory.
"""

from __future__ import annotations

import hashlib
import json
import os
import random
import sys
import threading
import time

BLOCK = 2**22


def free_bytes() -> int:
    with open("/proc/meminfo") as lines:
        return (
            next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable")) * 1024
        )


def main(seconds: float, share: float) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    blocks = max(int(free_bytes() * share) // len(cpus) // BLOCK, 2)
    pattern = random.Random(0).randbytes(BLOCK + 256)
    # Each pass shifts the pattern, so that every cell takes both values.
    digests = [hashlib.sha512(pattern[shift : shift + BLOCK]).digest() for shift in range(16)]
    deadline = time.monotonic() + seconds
    checked = dict.fromkeys(cpus, 0)
    wrong: set[int] = set()

    def burn(cpu: int) -> None:
        # Hashing frees Python's lock, so the threads do run at once.
        os.sched_setaffinity(0, [cpu])
        held: dict[int, tuple[int, bytes]] = {}
        step = 0
        while time.monotonic() < deadline:
            place = step % blocks
            shift = (place + step // blocks) % len(digests)
            earlier = [held[place]] if place in held else []
            held[place] = (shift, pattern[shift : shift + BLOCK])
            for own, block in (*earlier, held[place], held[place // 2]):
                checked[cpu] += BLOCK
                if hashlib.sha512(block).digest() != digests[own]:
                    wrong.add(cpu)
            step += 1

    threads = [threading.Thread(target=burn, args=(cpu,)) for cpu in cpus]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(json.dumps({"cpus": len(cpus), "bytes": sum(checked.values()), "wrong": sorted(wrong)}))


if __name__ == "__main__":
    main(float(sys.argv[1]), float(sys.argv[2]))
