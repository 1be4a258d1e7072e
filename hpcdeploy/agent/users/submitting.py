"""submit."""

from __future__ import annotations

import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from hpcdeploy.agent.jobs import launchers, logs
from hpcdeploy.agent.jobs.placing import place
from hpcdeploy.agent.jobs.request import Placed
from hpcdeploy.agent.jobs.script import Script
from hpcdeploy.agent.jobs.site import JobSite, usage
from hpcdeploy.agent.jobs.waiting import Follower, wait
from hpcdeploy.agent.schedulers.interface import Runner, Status
from hpcdeploy.agent.users.arguments import request
from hpcdeploy.agent.users.explaining import explanation
from hpcdeploy.agent.users.preparing import check_environment, say, with_image, with_snapshot
from hpcdeploy.base import effects
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.report import Report

_QUIET_SECONDS = 5


def show_script(report: Report, script: str) -> None:
    report.fields["script"] = script
    report.print(script.rstrip("\n"))


def submit(report: Report, site: JobSite, runner: Runner, given: Namespace) -> None:
    report.fields.update(job_id=None, log=None)
    if given.interactive:
        return _open_terminal(report, site, runner, given)
    placed = place(site, runner, request(given))
    check_environment(report, site, placed)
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
    _check_grace(report, runner, placed)
    launcher = launchers.find(given.command) if given.per_node is None else None
    if launcher and launcher.position is None and placed.shape.per_node:
        say(f"The script starts {launcher.name}, so it runs once on each host.")
    report.print_problems()
    if not given.dry_run and not os.access(".", os.W_OK):
        raise BadInput(
            Problem(
                "usage",
                f"The log cannot be written in {os.getcwd()}.",
                "Submit from your own folder.",
            )
        )
    if given.snapshot:
        placed = with_snapshot(report, placed)
    placed = with_image(report, site, placed, not given.no_https)
    script = Script(site, runner, placed).of_job()
    if given.dry_run:
        return show_script(report, script)
    job, log = runner.submit(script, placed.shape, given.wait)
    effects.changing()
    report.fields.update(job_id=job, log=(log := os.path.abspath(log)))
    logs.remember(site.cluster, job, log)
    (say if given.wait else report.print)(f"Submitted job {job}. Its log is {log}")
    if given.wait:
        follow = Follower(log, sys.stdout.buffer).catch_up
        end(report, site, runner, job, await_job(runner, job, bool if report.as_json else follow))


def _check_grace(report: Report, runner: Runner, placed: Placed) -> None:
    wanted, partition = placed.shape.grace, placed.shape.partition
    if wanted and (given := runner.preemption_grace(partition)) is not None and given < wanted:
        message = f"When it is preempted, a job in {partition} has {given} s to save, not {wanted}."
        remedy = "Save at intervals too, or ask the admin for a longer GraceTime."
        report.add([Problem("short-grace", message, remedy, "warning")])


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


def end(report: Report, site: JobSite, runner: Runner, job: str, status: Status) -> None:
    report.fields.update(state=status.state, exit_code=status.code)
    if status.code is None:
        message = f"It is not known how job {job} ended, or whether there was one."
        raise Failure(Problem("unknown-job", message, f"See `hpcdeploy job logs {job}`."))
    if status.code:
        cause = explanation(site, runner, job, status)
        report.fields["cause"] = cause.cause
        detail = f" ({status.detail})" if status.detail else ""
        said = "" if cause.cause == "exit" else f" It died {cause.because}."
        message = f"Job {job} ended with exit code {status.code}{detail}.{said}"
        report.add([Problem("job-failed", message, cause.remedy)])
        report.end_with(status.code)


def _open_terminal(report: Report, site: JobSite, runner: Runner, given: Namespace) -> None:
    if (
        given.nodes > 1
        or given.requeue
        or given.grace
        or given.stall
        or given.mpi
        or given.snapshot
        or report.as_json
    ):
        raise usage("--interactive is for one host and a person.", "Leave out the other flags.")
    placed = place(site, runner, replace(request(given), per_node=True))
    check_environment(report, site, placed)
    report.print_problems()
    placed = with_image(report, site, placed, not given.no_https)
    if not (
        command := runner.interactive(placed.shape, Script(site, runner, placed).of_terminal())
    ):
        raise usage("--interactive needs Slurm.", "Use `qsub -I`, `qrsh` or `ssh`.")
    if given.dry_run:
        return show_script(report, shlex.join(command))
    os.execvp(command[0], command)
