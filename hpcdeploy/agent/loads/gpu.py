"""Loads each GPU in turn, since GPUs that share a PCIe switch would halve each other's transfers.

Usage: gpu.py cuda|cpu. With `cpu` the same steps run small, which is how they are tested without a
GPU.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Callable

import torch

UNDER_LOAD = "pcie.link.gen.current,clocks_throttle_reasons.active"


def main(kind: str) -> None:
    for index in range(torch.cuda.device_count()) if kind == "cuda" else [0]:
        print(json.dumps({"index": index, **measure(torch.device(kind, index))}), flush=True)
        torch.cuda.empty_cache()


def measure(device: torch.device) -> dict[str, object]:
    on_gpu = device.type == "cuda"
    side, size, dtype = (8192, 2**30, torch.float16) if on_gpu else (256, 2**24, torch.float32)

    def per_second(step: Callable[[], object], seconds: float) -> float:
        """Ever longer runs, so that the last is at the clock that the GPU can hold."""
        repeats = 1
        while True:
            started = time.perf_counter()
            for _ in range(repeats):
                step()
            if on_gpu:
                torch.cuda.synchronize(device)
            if (spent := time.perf_counter() - started) > seconds and repeats > 1:
                return repeats / spent
            repeats *= 2

    correct = multiplies_correctly(device, side, dtype)
    # Random values, because a GPU draws less power and runs faster on regular ones.
    left, right, product = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
    source = torch.randint(0, 255, (size,), device=device, dtype=torch.uint8)
    target = torch.empty_like(source)
    in_ram = torch.ones(size // 4, dtype=torch.uint8, pin_memory=on_gpu)

    def multiply() -> None:
        torch.matmul(left, right, out=product)

    def upload() -> None:
        target[: len(in_ram)].copy_(in_ram, non_blocking=True)

    figures = {
        "compute": per_second(multiply, 1.0 if on_gpu else 0.05) * 2 * side**3 / 1e12,
        "memory": per_second(lambda: target.copy_(source), 0.2) * 2 * size / 1e9,
    }
    copies = bool(torch.equal(source, target))
    figures["transfer"] = per_second(upload, 0.2) * len(in_ram) / 1e9
    state = ""
    if on_gpu:
        query = [
            "nvidia-smi",
            f"--id={device.index}",
            f"--query-gpu={UNDER_LOAD}",
            "--format=csv,noheader",
        ]
        with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as asking:
            while asking.poll() is None:
                per_second(upload, 0.01)
                per_second(multiply, 0.05)
            state = asking.communicate()[0].strip()
    return {**figures, "multiplies": correct, "copies": copies, "under_load": state}


def multiplies_correctly(device: torch.device, side: int, dtype: torch.dtype) -> bool:
    """With entries of -1, 0 and 1 every sum is exact.

    The CPU checks the product by multiplying both with a vector.
    """
    left, right = (torch.randint(-1, 2, (side, side), dtype=torch.int8) for _ in range(2))
    product = (left.to(device, dtype) @ right.to(device, dtype)).cpu().float()
    vector = torch.randint(0, 2, (side,)).float() * 2 - 1
    return bool(torch.equal(product @ vector, left.float() @ (right.float() @ vector)))


if __name__ == "__main__":
    main(sys.argv[1])
