"""One rank of an all-reduce through torch.distributed, checked and then timed at each size.

Usage: allreduce.py nccl|gloo SECONDS BYTES...
"""

from __future__ import annotations

import json
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

BATCHES = 3
BATCH_SECONDS = 0.2
# The elements differ along the tensor, so that a block that lands in the wrong place shows.
PERIOD = 16


def main(backend: str, seconds: float, sizes: list[int]) -> None:
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if backend == "nccl"
        else torch.device("cpu")
    )
    if backend == "nccl":
        torch.cuda.set_device(device)
        # The comparison needs room as well.
        sizes = [
            size
            for size in sizes
            if 4 * size <= torch.cuda.get_device_properties(device).total_memory
        ]
    dist.init_process_group(backend, timeout=timedelta(seconds=2 * seconds))
    rank, world = dist.get_rank(), dist.get_world_size()
    pattern = torch.arange(1, PERIOD + 1, dtype=torch.float32, device=device)
    # Small whole numbers, whose sums are exact in any order.
    total = sum(other % 7 + 1 for other in range(world))
    for size in sizes:
        data = (pattern * (rank % 7 + 1)).repeat(size // 4 // PERIOD)
        dist.all_reduce(data)
        wrong = int(torch.count_nonzero(data.view(-1, PERIOD) != pattern * total))
        once = timed(data.zero_(), 1)
        repeats = max(1, min(50, int(BATCH_SECONDS / once)))
        best = min(timed(data, repeats) for _ in range(BATCHES if once < 1 else 1))
        print(
            json.dumps({"world": world, "bytes": size, "seconds": best, "wrong": wrong}), flush=True
        )
        # A path this slow has shown what it can, and larger sizes would only run into the time
        # limit.
        if best > 0.5:
            break
    dist.destroy_process_group()


def timed(data: torch.Tensor, repeats: int) -> float:
    """The slowest rank's time for one. Every rank gets the same answer, and so decides the same."""
    spent = torch.zeros(1, device=data.device)
    dist.all_reduce(spent)
    spent.item()
    started = time.perf_counter()
    for _ in range(repeats):
        dist.all_reduce(data)
    # Reading an element waits for the GPU.
    data[0].item()
    spent.fill_((time.perf_counter() - started) / repeats)
    dist.all_reduce(spent, dist.ReduceOp.MAX)
    return float(spent.item())


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), [int(size) for size in sys.argv[3:]])
