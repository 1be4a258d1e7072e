"""job why and job stats."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

from hpcdeploy.agent.jobs import errors, logs, why
from hpcdeploy.agent.jobs.site import JobSite
from hpcdeploy.agent.schedulers import slurm_causes
from hpcdeploy.agent.schedulers.interface import Cause, JobFacts, Runner, Spent, Status
from hpcdeploy.agent.watch import asking, record
from hpcdeploy.agent.watch.diagnosis import diagnose
from hpcdeploy.agent.watch.record import Record
from hpcdeploy.base.durations import spoken
from hpcdeploy.base.hostlist import expand
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.base.report import Report

_FORGOTTEN = "stopped by Slurm"


class _Known(NamedTuple):
    facts: JobFacts
    log: str | None
    record: Record


def _known(site: JobSite, runner: Runner, job: str) -> _Known:
    facts = runner.facts(job)
    log = logs.log_of(site.cluster, job) or facts.log
    return _Known(facts, log, record.read(log, job))


def _ended_by_slurm(log: str | None, kept: Record) -> Cause | None:
    last_run = errors.tail(log, kept.runs[-1].offset if kept.runs else 0)
    return slurm_causes.ending_in(last_run, kept.job)


def _cause(known: _Known, status: Status) -> Cause:
    runs = known.record.runs
    log = errors.tail(known.log, runs[-1].offset if runs else 0)
    facts = known.facts
    if status.detail == _FORGOTTEN:
        facts = replace(facts, cause=_ended_by_slurm(known.log, known.record))
    return why.explain(status, facts, log, known.record)


def explanation(site: JobSite, runner: Runner, job: str, status: Status) -> Cause:
    return _cause(_known(site, runner, job), status)


def as_recorded(site: JobSite, job: str) -> Status:
    """Of a job that Slurm has forgotten, as it does after five minutes without accounting."""
    log = logs.log_of(site.cluster, job)
    kept = record.read(log, job)
    if kept.runs and kept.runs[-1].code is not None:
        return Status("ended", kept.runs[-1].code)
    if _ended_by_slurm(log, kept):
        return Status("ended", 128 + signal.SIGTERM, _FORGOTTEN)
    return Status("unknown")


def spent(site: JobSite, runner: Runner, job: str, status: Status) -> Spent:
    """With the time of its earlier runs, which only its record has."""
    latest = runner.spent(job)
    kept = record.read(logs.log_of(site.cluster, job), job)
    if not kept.runs:
        return latest
    restarts = max(latest.restarts, kept.restarts)
    is_told = latest.seconds is not None and status.state != "queued"
    recorded = [run for run in kept.runs if run.number < restarts or not is_told]
    seconds = sum(run.seen - run.began for run in recorded)
    if is_told:
        seconds += latest.seconds or 0
    hosts = latest.hosts or (expand(kept.runs[-1].hosts) if status.over else [])
    return Spent(hosts, round(seconds), restarts)


def _look(site: JobSite, job: str, known: _Known) -> Cause:
    # Trials are no ranks of one program, and print nothing to the job's log.
    if elsewhere := logs.trial_logs(known.log):
        return replace(why.RUNNING, remedy=f"It is a sweep, which is not watched. {elsewhere}")

    def silent() -> float:
        """The record has the ranks' last output, but is written only now and then."""
        if runs := record.read(known.log, job).runs:
            return runs[-1].seen - (runs[-1].last_output or runs[-1].began)
        with contextlib.suppress(OSError):
            return time.time() - os.path.getmtime(known.log or "")
        return 0

    found = diagnose(site.program, job, known.facts.hosts, silent, None)
    if found.is_blind and known.log and known.record.runs:
        return asking.ask(known.log) or found.cause
    return found.cause


def _restarts(known: _Known, status: Status) -> list[dict[str, Any]]:
    runs = known.record.runs
    ended = runs if status.state == "queued" else runs[:-1]
    return [
        {
            "at": datetime.fromtimestamp(run.ended or run.seen, timezone.utc).strftime("%FT%TZ"),
            "cause": run.ending.cause,
            "host": run.ending.host,
            "message": run.ending.because.removeprefix("because "),
        }
        for run in ended
        if run.ending
    ]


def job_why(report: Report, site: JobSite, runner: Runner, job: str, status: Status) -> None:
    known = _known(site, runner, job)
    cause = _cause(known, status)
    if cause == why.RUNNING and known.facts.hosts:
        cause = _look(site, job, known)
        if (now := runner.poll(job)).state not in ("running", "unknown"):
            status = now
            cause = _cause(known := _known(site, runner, job), status)
    if status.state == "running" and cause.because.startswith("because "):
        cause = replace(cause, remedy="Slurm is about to end this run.")
    message = why.sentence(job, status, cause)
    restarts = _restarts(known, status)
    report.fields.update(
        state=status.state,
        cause=cause.cause,
        message=message,
        remedy=cause.remedy or None,
        rank=cause.rank,
        host=cause.host,
        where=cause.where,
        restarts=restarts,
    )
    report.print(f"{message} {cause.remedy}".strip())
    for number, restart in enumerate(restarts, 1):
        report.print(f"Restart {number} at {restart['at']}: {restart['message']}.")


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def job_stats(report: Report, site: JobSite, runner: Runner, job: str, status: Status) -> None:
    known = _known(site, runner, job)
    runs = known.record.runs
    if not runs:
        message = f"Nothing has been measured of job {job}."
        remedy = "A job is measured once it runs, if `submit` gave it to Slurm."
        raise Failure(Problem("no-stats", message, remedy))
    used = [run.usage for run in runs]
    readings = sum(usage.gpu_readings for usage in used)
    capacity = sum(usage.cpu_capacity for usage in used)
    figures = {
        "restarts": max(known.facts.restarts, known.record.restarts),
        "lost_seconds": round(known.record.lost_seconds(None if status.over else time.time())),
        "run_seconds": round(sum(run.seen - run.began for run in runs)),
        "gpu_use": round(sum(usage.gpu_use for usage in used) / readings, 3) if readings else None,
        "gpu_memory": max(usage.gpu_memory for usage in used) if readings else None,
        "cpu_use": round(sum(usage.cpu_seconds for usage in used) / capacity, 3)
        if capacity
        else None,
        "memory": max(usage.memory for usage in used) if capacity else None,
    }
    report.fields.update(state=status.state, **figures)

    def shown(share: str, most: str, where: str) -> str:
        if (use := figures[share]) is None:
            return "not measured"
        return f"{use:.0%} used, and at most {_size(figures[most] or 0)} {where}"

    report.print(f"Job {job} has run for {spoken(figures['run_seconds'] or 0)}.")
    report.print(f"GPUs      {shown('gpu_use', 'gpu_memory', 'on one GPU')}")
    report.print(f"CPUs      {shown('cpu_use', 'memory', 'of RAM on one host')}")
    lost = f", which lost {spoken(figures['lost_seconds'] or 0)}" if figures["restarts"] else ""
    report.print(f"Restarts  {figures['restarts']}{lost}")
