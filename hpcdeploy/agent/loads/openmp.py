"""Times a matrix product on one OpenMP thread and on one for each core."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

import torch


def cores(cpus: set[int]) -> int:
    lists = (
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus
    )
    return len({path.read_text() if path.exists() else path for path in lists})


def seconds(threads: int, side: int) -> float:
    torch.set_num_threads(threads)
    matrix, times = torch.randn(side, side), []
    for _ in range(3):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    # The parent's, since OpenMP may have bound this thread to one core as torch was imported.
    allowed = os.sched_getaffinity(os.getppid())
    count = cores(allowed)
    side = 4096 if count > 8 else 1536
    print(
        json.dumps(
            {
                "cpus": len(allowed),
                "cores": count,
                "speedup": seconds(1, side) / seconds(count, side),
            }
        )
    )


if __name__ == "__main__":
    main()
