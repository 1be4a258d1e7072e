"""job: lists a user's jobs, and follows one."""

from __future__ import annotations

import io
import os
import sys
from argparse import Namespace
from dataclasses import asdict

from hpcdeploy.agent.jobs.logs import log_of, trial_logs
from hpcdeploy.agent.jobs.site import JobSite, usage
from hpcdeploy.agent.jobs.waiting import Follower
from hpcdeploy.agent.schedulers.interface import Runner, Spent, Status
from hpcdeploy.agent.users.explaining import as_recorded, job_stats, job_why, spent
from hpcdeploy.agent.users.submitting import await_job, end
from hpcdeploy.base.durations import spoken
from hpcdeploy.base.hostlist import brief
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.report import Report


def job(report: Report, site: JobSite, runner: Runner, given: Namespace) -> None:
    if given.action != "list" and given.id is None:
        raise usage("The job's id is missing.", "`hpcdeploy job list` shows your jobs.")
    if given.action == "list" and given.id is not None:
        raise usage(
            "`job list` takes no id.", f"For one job, use `hpcdeploy job status {given.id}`."
        )
    if given.follow and given.action != "logs":
        raise usage("-f is only for `job logs`.", "Leave it out.")
    if given.action == "list":
        return _list(report, runner)
    report.fields["job_id"] = given.id
    if given.action == "logs":
        return _logs(report, site, runner, given.id, given.follow)
    status = runner.poll(given.id)
    if status.state == "unknown" and given.action in ("why", "status", "wait"):
        status = as_recorded(site, given.id)
    if given.action == "stats":
        return job_stats(report, site, runner, given.id, status)
    if status.state == "unknown":
        message = f"Job {given.id} is not known here, or no longer."
        log = log_of(site.cluster, given.id)
        remedy = f"Its log may say how it ended: {log}" if log else "Check the id."
        raise BadInput(Problem("unknown-job", message, remedy))
    if given.action == "why":
        return job_why(report, site, runner, given.id, status)
    if given.action == "wait":
        return end(
            report,
            site,
            runner,
            given.id,
            status if status.over else await_job(runner, given.id, bool),
        )
    if given.action == "cancel" and not status.over:
        runner.cancel(given.id)
        status = await_job(runner, given.id, bool)
    _show(report, given.id, status)
    if given.action == "status":
        _show_spent(report, spent(site, runner, given.id, status))


def _show_spent(report: Report, used: Spent) -> None:
    report.fields.update(hosts=list(used.hosts), seconds=used.seconds, restarts=used.restarts)
    if used.hosts:
        report.print(f"Hosts      {brief(used.hosts)}")
    if used.seconds is not None:
        report.print(f"Time used  {spoken(used.seconds)}")
        report.print(f"Restarts   {used.restarts}")


def _show(report: Report, job: str, status: Status) -> None:
    report.fields.update(state=status.state, exit_code=status.code)
    code = f"exit code {status.code}" if status.code is not None else ""
    words = (status.state.replace("unknown", "ended"), code, status.detail)
    report.print(f"Job {job}: {', '.join(filter(None, words))}")


def _list(report: Report, runner: Runner) -> None:
    jobs = runner.own_jobs()
    report.fields["jobs"] = [asdict(own) for own in jobs]
    rows = [("Job", "State", "Name", "Partition", "Time", "Where")]
    for job in jobs:
        name = "".join(letter if letter.isprintable() else " " for letter in job.name)
        rows.append((job.job_id, job.state, name, job.partition, job.elapsed, job.where))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    report.print("\n".join(lines) if jobs else "You have no job that waits or runs.")


def _logs(report: Report, site: JobSite, runner: Runner, job: str, follow: bool) -> None:
    if not (log := log_of(site.cluster, job) or runner.facts(job).log):
        message = f"It is not known where job {job} has its log."
        raise BadInput(Problem("unknown-job", message, "Check the id."))
    report.fields["log"] = log
    if elsewhere := trial_logs(log):
        report.add([Problem("trial-logs", f"Job {job} is a sweep.", elsewhere, "warning")])
        report.print_problems()
    output = io.BytesIO() if report.as_json else sys.stdout.buffer
    follower = Follower(log, output)
    if follow:
        await_job(runner, job, follower.catch_up)
    elif not os.access(log, os.R_OK):
        remedy = f"`hpcdeploy job why {job}` says whether it has started."
        raise Failure(Problem("no-log", f"{log} is not there, or not yours to read.", remedy))
    follower.catch_up()
    if isinstance(output, io.BytesIO):
        report.fields["output"] = output.getvalue().decode(errors="replace")
