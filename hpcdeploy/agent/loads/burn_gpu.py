"""Fills one GPU's memory, multiplies matrices on it, and checks both.

Usage: burn_gpu.py cuda|cpu SECONDS. The GPU is LOCAL_RANK. With `cpu` the same steps run small,
which is how they are tested without a GPU.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time

import torch

_PATTERNS = (0x55555555, -0x55555556, 0, -1)


def main(kind: str, seconds: float) -> None:
    index = int(os.environ["LOCAL_RANK"])
    on_gpu = kind == "cuda"
    device = torch.device(kind, index if on_gpu else 0)
    side, dtype, size = (8192, torch.float16, 2**26) if on_gpu else (256, torch.float32, 2**16)
    left, right, product = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
    first = left @ right
    addresses = torch.arange(size, device=device, dtype=torch.int32)
    # What is left is for the comparisons.
    count = int(torch.cuda.mem_get_info(device)[0] * 0.9) // (4 * size) - 4 if on_gpu else 4
    blocks = [torch.empty_like(addresses) for _ in range(max(count, 1))]
    deadline = time.monotonic() + seconds
    rates: list[float] = []
    bad_words = bad_products = 0
    while time.monotonic() < deadline or len(rates) < 2:
        pattern = _PATTERNS[len(rates) % len(_PATTERNS)]
        for number, block in enumerate(blocks):
            torch.bitwise_xor(addresses, pattern ^ number, out=block)
        # Reading an element waits for the GPU.
        blocks[-1][0].item()
        started = time.perf_counter()
        repeats = 0
        while time.perf_counter() - started < min(5, seconds / 8):
            for _ in range(20):
                torch.matmul(left, right, out=product)
            bad_products += not torch.equal(product, first)
            repeats += 20
        rates.append(repeats * 2 * side**3 / (time.perf_counter() - started) / 1e12)
        for number, block in enumerate(blocks):
            bad_words += int(torch.count_nonzero(block != addresses ^ (pattern ^ number)))
    query = ["nvidia-smi", f"--id={index}", "--query-gpu=temperature.gpu", "--format=csv,noheader"]
    celsius = subprocess.run(query, capture_output=True, text=True).stdout.strip() if on_gpu else ""
    record = {"index": index, "first": rates[0], "last": rates[-1], "celsius": celsius}
    verified = {
        "bytes": 4 * size * len(blocks),
        "bad_words": bad_words,
        "bad_products": bad_products,
    }
    print(json.dumps({**record, **verified}))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
