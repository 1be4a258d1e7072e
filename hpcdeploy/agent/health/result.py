"""What a check found."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from hpcdeploy.agent.health.traits import Cure, Harm, Traits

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
    # The parts at fault: `GPU 3`, a GPU's bus address, or an adapter's name.
    devices: tuple[str, ...] = ()
    # Of a `skip`: the check broke, or its evidence was lost. The run then fails.
    incomplete: bool = False

    def figures(self) -> dict[str, float]:
        if self.by_host or not self.unit or not isinstance(self.measured, (int, float)):
            return dict(self.by_host)
        return dict.fromkeys(self.hosts, self.measured)


def finding(
    status: Status,
    message: str,
    *,
    measured: float | str | None = None,
    expected: float | str | None = None,
    unit: str | None = None,
    remedy: str | None = None,
    hosts: Iterable[str] = (),
    by_host: Mapping[str, float] | None = None,
    pinned: bool = True,
    harm: Harm | None = None,
    cure: Cure | None = None,
    devices: Iterable[str] = (),
) -> Result:
    """The engine supplies the id, and the hosts of a finding that is about one host."""
    return Result(
        id="",
        status=status,
        hosts=tuple(hosts),
        message=message,
        measured=measured,
        expected=expected,
        unit=unit,
        remedy=remedy,
        by_host=by_host or {},
        pinned=pinned,
        harm=harm,
        cure=cure,
        devices=tuple(devices),
    )


passed = partial(finding, "pass")
warned = partial(finding, "warn")
failed = partial(finding, "fail")
not_judged = partial(finding, "skip")


def unanswered(error: object) -> Result:
    remedy = "Mend that, or look for a hung mount or process. Then check again."
    return failed(f"The test did not run to its end: {error}.", remedy=remedy, harm=Harm.UNSURE)


def broken(error: Exception) -> Result:
    """The finding of a check that raised."""
    message = f"Not judged: the check broke ({type(error).__name__}: {str(error)[:200]})."
    remedy = "Report this as a fault of hpcdeploy, with the run's evidence."
    return replace(not_judged(message, remedy=remedy), incomplete=True)


def completed(result: Result, check: str, traits: Traits) -> Result:
    """Adds what the check's declaration says."""
    is_failure = result.status == "fail"
    return replace(
        result,
        id=result.id or check,
        harm=(result.harm or traits.harm) if is_failure else None,
        cure=(result.cure or traits.cure) if is_failure else None,
    )


def folded(by_host: Mapping[str, Result | None]) -> Iterator[Result]:
    """One result for all the hosts that have the same.

    None says that the check does not apply to a host.
    """
    return folded_pairs(by_host.items())


def folded_pairs(found: Iterable[tuple[str, Result | None]]) -> Iterator[Result]:
    hosts: dict[Result, dict[str, None]] = {}
    for host, result in found:
        if result:
            hosts.setdefault(result, {})[host] = None
    return (replace(result, hosts=tuple(names)) for result, names in hosts.items())


def skipped(reasons: Mapping[str, str]) -> Iterator[Result]:
    return folded({host: not_judged(f"Not tested: {why}.") for host, why in reasons.items()})
