"""Measurements that are worth a picture.

Checks leave them with the survey, and the HTML report draws them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Matrix:
    title: str
    unit: str
    hosts: list[str]
    # For each pair that was tested: its latest figure, and whether that passed.
    cells: dict[tuple[str, str], tuple[float, bool]]


@dataclass(frozen=True)
class Curves:
    title: str
    # For each label: message sizes in bytes, with GB/s.
    lines: dict[str, list[tuple[int, float]]]
    floor: float
