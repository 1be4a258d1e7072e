"""report: what the cluster delivered in a period, and what its faults cost."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.agent.health.events import epoch, timestamp
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.maintenance import delivery, node_history
from hpcdeploy.maintenance.delivery import Durations, GpuHours, Incident, Period, Step, durations
from hpcdeploy.operations import report_page
from hpcdeploy.operations.history import read_entries
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.operations.usage import period, read_records, require_records
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.scheduler_folders import setup_of


@dataclass(frozen=True)
class ReportRequest:
    source: Source
    since: str = "30d"
    until: str | None = None
    html: Path | None = None


@dataclass(frozen=True)
class AccountUse:
    name: str
    # With those of the accounts below it.
    gpu_hours: float
    budget: int | None
    budget_period: str


@dataclass
class ReportResult(Outcome):
    since: str | None = None
    until: str | None = None
    availability: float | None = None
    goodput: float | None = None
    gpu_hours: GpuHours | None = None
    waiting: Durations | None = None
    time_to_notice: Durations | None = None
    time_to_repair: Durations | None = None
    accounts: list[AccountUse] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


def report(request: ReportRequest, listener: Listener) -> ReportResult:
    result = ReportResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        since, until = period(request.since, request.until)
        until = int(min(until or time.time(), time.time()))
        margin = delivery.NOTICE_SECONDS
        question = require_records(setup_of(cluster).runs(since - margin, until))
        if not (gpus := {h.name: h.group.spec.gpu_count for h in cluster.with_role("compute")}):
            raise BadInput(Problem("usage", "The file has no compute nodes.", "Add some."))
        known = _known_period(result, cluster, Period(int(since), until))
        if unwatched := gpus.keys() - set(cluster.healed_nodes):
            message = f"Healing is off on {fold(unwatched)}, so their faults may be missing here."
            result.warn([Problem("not-watched", message, "Set `scheduler.health_check`.")])
        listener.doing("Reading the records of jobs")
        runs = read_records(cluster, question)
        found = delivery.Delivery(known, gpus, runs, node_history.read(cluster))
        hours = found.gpu_hours()
        result.since = timestamp(known.start)
        result.until = timestamp(known.end)
        result.gpu_hours = hours
        result.availability = found.availability()
        result.goodput = round(1 - hours.wasted / hours.used, 6) if hours.used else None
        result.waiting = found.waiting()
        result.incidents = found.incidents
        result.time_to_notice = durations([one["notice_seconds"] for one in found.incidents])
        result.time_to_repair = durations([one["repair_seconds"] for one in found.incidents])
        result.accounts = _accounts(cluster, found.hours_by_account())
        result.steps = found.steps()
        if request.html:
            page = report_page.page(cluster.name, result)
            effects.changing()
            request.html.write_text(page, encoding="utf-8")
    return result


def _known_period(result: ReportResult, cluster: Cluster, asked: Period) -> Period:
    """The time before the first `apply` has no events, and would pass for one with no faults."""
    entries = read_entries(result, cluster)
    first = epoch(entries[0].time) if entries else asked.end
    if max(first, asked.start) >= asked.end:
        message = "hpcdeploy has no records of this cluster for that period."
        raise BadInput(Problem("usage", message, "`history` shows when they begin."))
    if first > asked.start:
        message = f"The report begins at {timestamp(first)}, as the history does."
        result.warn([Problem("short-period", message, "`usage` has the jobs before that.")])
    return Period(max(first, asked.start), asked.end)


def _accounts(cluster: Cluster, hours: Mapping[str, float]) -> list[AccountUse]:
    scheduler = cluster.spec.scheduler
    assert scheduler
    declared = {name.lower(): account for name, account in scheduler.accounts.items()}
    totals = {name: 0.0 for name, account in declared.items() if account.gpu_hours}
    for name, own in hours.items():
        while name and own:
            totals[name] = totals.get(name, 0) + own
            name = (declared[name].parent or "").lower() if name in declared else ""
    return [
        AccountUse(
            name=name,
            gpu_hours=round(total, 3),
            budget=declared[name].gpu_hours if name in declared else None,
            budget_period=scheduler.budget_period,
        )
        for name, total in sorted(totals.items(), key=lambda item: (-item[1], item[0]))
    ]
