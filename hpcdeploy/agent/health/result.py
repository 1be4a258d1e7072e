"""What a check found."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from hpcdeploy.agent.health.traits import Cure, Harm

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
    # Each host's own figure, where they differ from `measured`.
    by_host: Mapping[str, float] = field(default_factory=dict, compare=False)
    # False when the fault lies between the hosts, or could be in any of them. Such hosts are not
    # drained.
    pinned: bool = True
    # Of a failure. The engine gives those of the check, unless the finding has its own.
    harm: Harm | None = None
    cure: Cure | None = None

    def figures(self) -> dict[str, float]:
        if self.by_host or not self.unit or not isinstance(self.measured, (int, float)):
            return dict(self.by_host)
        return dict.fromkeys(self.hosts, self.measured)


def folded(by_host: Mapping[str, Result | None]) -> Iterator[Result]:
    """One result for all the hosts that have the same.

    None says that the check does not apply to a host.
    """
    hosts: dict[Result, list[str]] = {}
    for host, result in by_host.items():
        if result:
            hosts.setdefault(result, []).append(host)
    return (replace(result, hosts=tuple(names)) for result, names in hosts.items())


def skipped(check: str, reasons: Mapping[str, str]) -> Iterator[Result]:
    return folded(
        {
            host: Result(check, "skip", (), f"Not tested: {reason}.")
            for host, reason in reasons.items()
        }
    )


def unanswered(check: str, error: object) -> Result:
    remedy = (
        "Look for a hung mount or process."
        if "no answer" in str(error)
        else "Mend that, and check again."
    )
    return Result(check, "fail", (), f"The test did not run to its end: {error}.", remedy=remedy)
