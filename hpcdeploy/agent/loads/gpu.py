"""Loads each GPU in turn, since GPUs that share a PCIe switch would halve each other's transfers.

Usage: gpu.py cuda|cpu. With `cpu` the same steps run small, which is how they are tested without a
GPU.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

UNDER_LOAD = "pcie.link.gen.current,clocks_throttle_reasons.active"
PCI_DEVICES = "/sys/bus/pci/devices"


def main(kind: str) -> None:
    """Each GPU has a process of its own, so one that fails costs no other its figures."""
    # CUDA does not survive a fork, so this process never starts it.
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, forking) as pool:
        buses = pool.submit(gpu_buses).result() if kind == "cuda" else [""]
    failed = False
    for index, bus in enumerate(buses):
        process = forking.Process(target=load, args=(kind, index, bus))
        process.start()
        process.join()
        failed |= process.exitcode != 0
    if failed:
        sys.exit(1)


def gpu_buses() -> list[str]:
    """The PCI address of each GPU, in CUDA's order."""
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        raise OSError(f"CUDA does not start: error {code}")
    buses = []
    for index in range(count.value):
        device, bus = ctypes.c_int(), ctypes.create_string_buffer(32)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetPCIBusId(bus, len(bus), device)
        buses.append(bus.value.decode().lower())
    return buses


def bind(bus: str) -> None:
    """To the CPUs beside the GPU. Memory that is touched afterwards lies on their NUMA node."""
    with contextlib.suppress(FileNotFoundError), open(f"{PCI_DEVICES}/{bus}/local_cpus") as file:
        mask = int(file.read().replace(",", ""), 16)
        if near := {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1}:
            os.sched_setaffinity(0, near)
            torch.set_num_threads(min(len(near), torch.get_num_threads()))


def load(kind: str, index: int, bus: str) -> None:
    bind(bus)
    if kind == "cuda":
        # Otherwise pinning memory makes a context on GPU 0.
        torch.cuda.set_device(index)
    figures = measure(torch.device(kind, index), bus)
    print(json.dumps({"index": index, **figures}), flush=True)


def measure(device: torch.device, bus: str) -> dict[str, object]:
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
    if bus:
        query = [
            "nvidia-smi",
            f"--id={bus}",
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
