"""Findings as files for people and for other tools."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health.result import Result, Status
from hpcdeploy.checks.engine.charts import Curves, Matrix
from hpcdeploy.checks.store.evidence import StoredEvidence

# From best to worst.
STATUSES: tuple[Status, ...] = ("pass", "skip", "warn", "fail")


@dataclass(frozen=True)
class FailedPart:
    host: str
    host_serial: str
    # Empty where the finding is of the whole host.
    part: str
    slot: str
    serial: str
    finding: Result


@dataclass(frozen=True)
class Findings:
    record: StoredEvidence
    results: Sequence[Result]
    charts: Sequence[Matrix | Curves]
    strict: bool
    parts: Sequence[FailedPart] = ()

    def fails(self, result: Result) -> bool:
        is_bad = result.status == "fail" or result.incomplete
        return is_bad or (self.strict and result.status != "pass")

    def worst_first(self) -> list[Result]:
        return sorted(self.results, key=lambda result: -STATUSES.index(result.status))
