"""What a check found."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

Status = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Result:
    id: str
    status: Status
    hosts: tuple[str, ...]
    message: str
    measured: float | str | None = None
    expected: float | str | None = None
    unit: str | None = None
    remedy: str | None = None


def folded(by_host: Mapping[str, Result]) -> Iterator[Result]:
    """One result for all the hosts that have the same."""
    hosts: dict[Result, list[str]] = {}
    for host, result in by_host.items():
        hosts.setdefault(result, []).append(host)
    return (replace(result, hosts=tuple(names)) for result, names in hosts.items())
