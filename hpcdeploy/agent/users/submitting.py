"""submit and job."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable

from hpcdeploy.agent.jobs.request import place
from hpcdeploy.agent.jobs.script import Script
from hpcdeploy.agent.jobs.site import JobSite
from hpcdeploy.agent.jobs.waiting import Follower, wait
from hpcdeploy.agent.problems import BadInput, Failure, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.agent.schedulers.interface import Runner, Status
from hpcdeploy.agent.users.arguments import request

_QUIET_SECONDS = 5


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show_script(report: Report, script: str) -> None:
    report.fields["script"] = script
    report.print(script.rstrip("\n"))


def submit(report: Report, site: JobSite, runner: Runner, given: Namespace) -> None:
    report.fields.update(job_id=None, log=None)
    placed = place(site, runner, request(given))
    script = Script(site, runner, placed).of_job()
    if site.shared and not site.shares("."):
        message = (
            f"{os.getcwd()} is not on shared storage, so the job's hosts may lack it, "
            "and keep the log."
        )
        report.add(
            [
                Problem(
                    "not-shared",
                    message,
                    f"Submit from below {' or '.join(site.shared)}.",
                    "warning",
                )
            ]
        )
        report.print_problems()
    if given.dry_run:
        return show_script(report, script)
    if not os.access(".", os.W_OK):
        raise BadInput(
            Problem(
                "usage",
                f"The log cannot be written in {os.getcwd()}.",
                "Submit from your own folder.",
            )
        )
    job, log = runner.submit(script, placed.shape, given.wait)
    report.fields.update(job_id=job, log=(log := os.path.abspath(log)))
    (say if given.wait else report.print)(f"Submitted job {job}. Its log is {log}")
    if given.wait:
        follow = Follower(log, sys.stdout.buffer).catch_up
        end(report, job, await_job(runner, job, bool if report.as_json else follow), f"See {log}.")


def await_job(runner: Runner, job: str, meanwhile: Callable[[], object]) -> Status:
    started, told = time.monotonic(), set()

    def watch(status: Status) -> None:
        reason = status.detail.partition(" (")[0]
        if (
            status.state == "queued"
            and reason not in told
            and time.monotonic() - started > _QUIET_SECONDS
        ):
            told.add(reason)
            say(f"Job {job} is queued{f': {reason}' if reason else ''}.")
        meanwhile()

    try:
        return wait(runner, job, watch)
    except KeyboardInterrupt:
        failure = Failure(
            Problem("interrupted", f"Job {job} goes on.", f"`hpcdeploy job cancel {job}` ends it.")
        )
        failure.exit_code = 130
        raise failure from None


def end(report: Report, job: str, status: Status, remedy: str) -> None:
    report.fields.update(state=status.state, exit_code=status.code)
    if status.code is None:
        raise Failure(
            Problem(
                "unknown-job",
                f"It is not known how job {job} ended, or whether there was one.",
                remedy,
            )
        )
    if status.code:
        detail = f" ({status.detail})" if status.detail else ""
        report.add(
            [
                Problem(
                    "job-failed", f"Job {job} ended with exit code {status.code}{detail}.", remedy
                )
            ]
        )
        report.end_with(status.code)


def job(report: Report, site: JobSite, runner: Runner, given: Namespace) -> None:
    report.fields["job_id"] = given.id
    status = runner.poll(given.id)
    if status.state == "unknown":
        raise BadInput(
            Problem(
                "unknown-job", f"Job {given.id} is not known here, or no longer.", "Check the id."
            )
        )
    if given.action == "wait":
        return end(
            report,
            given.id,
            status if status.over else await_job(runner, given.id, bool),
            "See its log.",
        )
    if given.action == "cancel" and not status.over:
        runner.cancel(given.id)
        status = await_job(runner, given.id, bool)
    report.fields.update(state=status.state, exit_code=status.code)
    words = [
        status.state.replace("unknown", "ended"),
        *([f"exit code {status.code}"] if status.code is not None else []),
    ]
    report.print(f"Job {given.id}: {', '.join(filter(None, [*words, status.detail]))}")
