"""Copies RAM on all CPUs at once, and prints the GB/s read and written. It needs no environment."""

from __future__ import annotations

import ctypes
import json
import os
import threading
import time

MAX_THREADS = 128
ROUNDS = 8


def main() -> None:
    allowed = sorted(os.sched_getaffinity(0))
    cpus = allowed[:: -(-len(allowed) // MAX_THREADS)]
    # Far more than any cache, and far less than the free memory.
    size = min(
        max(2**25, 2**28 // len(cpus)),
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16 // len(cpus),
    )
    marks: list[float] = []
    together = threading.Barrier(len(cpus), lambda: marks.append(time.perf_counter()))

    def copy(cpu: int) -> None:
        # Pinned before it touches its buffers, so that they lie on its own NUMA node.
        os.sched_setaffinity(0, [cpu])
        source, target = ctypes.create_string_buffer(size), ctypes.create_string_buffer(size)
        ctypes.memset(source, 1, size)
        for _ in range(ROUNDS + 1):
            for _ in range(4):
                ctypes.memmove(target, source, size)
            together.wait()

    threads = [threading.Thread(target=copy, args=(cpu,)) for cpu in cpus]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    best = min(later - earlier for earlier, later in zip(marks, marks[1:]))
    print(json.dumps({"rate": 4 * 2 * size * len(cpus) / best / 1e9}))


if __name__ == "__main__":
    main()
