"""Reads `ib_write_bw`."""

import re


def read_write_bandwidth(text: str) -> list[tuple[int, float]]:
    """Each row's message size and average in GB/s. perftest's MB is 2**20 bytes."""
    scale = 1 / 8 if "BW average[Gb/sec]" in text else 2**20 / 1e9
    rows = re.findall(r"(?m)^\s*(\d+)\s+\d+\s+[\d.]+\s+([\d.]+)\s+[\d.]+\s*$", text)
    return [(int(size), float(average) * scale) for size, average in rows]
