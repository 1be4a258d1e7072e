"""report: what the cluster delivered in a period, and what its faults cost."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from hpcdeploy.agent.health.events import epoch, timestamp
from hpcdeploy.agent.schedulers.slurm_budgets import period_start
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
from hpcdeploy.spec.models.scheduler import Account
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
    # The share of the budget that was spent when the report ends, from 0 to 1 or beyond.
    budget_used: float | None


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
        result.accounts = _accounts(cluster, found.hours_by_account(), _spent(cluster, until))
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


def _spent(cluster: Cluster, until: float) -> dict[str, float]:
    """Each account's GPU hours in the last budget period that the report reaches into."""
    scheduler = cluster.spec.scheduler
    assert scheduler
    if not any(account.gpu_hours for account in scheduler.accounts.values()):
        return {}
    day = period_start(scheduler.budget_period, datetime.fromtimestamp(until - 1, UTC).date())
    since = datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()
    question = require_records(setup_of(cluster).usage(since, "account", until))
    return {row.name: row.gpu_hours for row in read_records(cluster, question)}


def _with_those_below(
    declared: Mapping[str, Account], hours: Mapping[str, float]
) -> dict[str, float]:
    totals = {name: 0.0 for name, account in declared.items() if account.gpu_hours}
    for name, own in hours.items():
        while name and own:
            totals[name] = totals.get(name, 0) + own
            name = (declared[name].parent or "").lower() if name in declared else ""
    return totals


def _accounts(
    cluster: Cluster, hours: Mapping[str, float], spent: Mapping[str, float]
) -> list[AccountUse]:
    scheduler = cluster.spec.scheduler
    assert scheduler
    declared = {name.lower(): account for name, account in scheduler.accounts.items()}
    budgets = {name: own.gpu_hours for name, own in declared.items() if own.gpu_hours}
    totals = _with_those_below(declared, hours)
    spent = _with_those_below(declared, spent)
    return [
        AccountUse(
            name=name,
            gpu_hours=round(total, 3),
            budget=budgets.get(name),
            budget_period=scheduler.budget_period,
            budget_used=round(spent[name] / budgets[name], 6) if name in budgets else None,
        )
        for name, total in sorted(totals.items(), key=lambda item: (-item[1], item[0]))
    ]
