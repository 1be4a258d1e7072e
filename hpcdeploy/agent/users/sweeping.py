"""sweep."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from hpcdeploy.agent.jobs.request import job_name, place, usage
from hpcdeploy.agent.jobs.site import JobSite
from hpcdeploy.agent.jobs.study import Search, Study, Trial
from hpcdeploy.agent.jobs.sweep import script
from hpcdeploy.agent.schedulers.interface import Array, Runner, Shape
from hpcdeploy.agent.users.arguments import request
from hpcdeploy.agent.users.submitting import await_job, say, show_script
from hpcdeploy.base import effects
from hpcdeploy.base.problems import Problem
from hpcdeploy.base.report import Report

# Slurm's default limit for an array.
_MOST_TASKS = 1000
_LOOK_SECONDS = 3


def sweep(report: Report, site: JobSite, runner: Runner, given: Namespace) -> None:
    folder = os.path.normpath(given.study or f"{given.name or job_name(given.command)}.sweep")
    report.fields.update(job_id=None, study=os.path.abspath(folder), trials=[], best=None)
    search = Search(
        given.command,
        sorted(given.param, key=lambda p: p.name),
        given.metric,
        given.maximize,
        given.seed,
    )
    study, wanted = Study(folder), range(1, given.trials + 1)

    def array(trials: list[int]) -> tuple[str, Shape]:
        placed = place(
            site,
            runner,
            request(given),
            Array(len(trials), min(given.parallel, len(trials)), folder),
        )
        if not placed.software.may_have("optuna"):
            raise usage(
                f"A sweep needs Optuna, and {placed.software} lacks it.",
                "Have `optuna` put in its `packages`.",
            )
        return script(site, runner, placed, search, trials), placed.shape

    def left() -> list[int]:
        return sorted(set(wanted) - set(study.finished()))

    first, _ = array((left() or list(wanted))[:_MOST_TASKS])
    if site.shared and not (site.shares(folder) and site.shares(".")):
        raise usage(
            "A sweep and its study need shared storage.",
            f"Run it below {' or '.join(site.shared)}.",
        )
    _check_same(study, search)
    if given.dry_run:
        return show_script(report, first)
    study.folder.mkdir(parents=True, exist_ok=True)
    with _alone(study):
        study.begin(search)
        watch = _Watch(study, search)
        if (job := study.job(site.cluster, site.scheduler)) and not runner.poll(job).over:
            say(f"Job {job} is still at this sweep.")
            await_job(runner, job, watch.now_and_then)
        remaining = left()
        for start in range(0, len(remaining), _MOST_TASKS):
            trials = remaining[start : start + _MOST_TASKS]
            study.mend()
            job, _ = runner.submit(*array(trials), waited_for=False)
            effects.changing()
            study.note_job(site.cluster, site.scheduler, job)
            report.fields["job_id"] = job
            say(
                f"Submitted job {job}, for {len(trials)} of {given.trials} trials. "
                f"Their logs are in {folder}"
            )
            await_job(runner, job, watch.now_and_then)
            if set(trials) & set(left()):
                break
        watch.look()
    _conclude(report, study, search, left())


def _check_same(study: Study, search: Search) -> None:
    before = study.search()
    if (
        not before
        and study.folder.exists()
        and set(os.listdir(study.folder)) - {".lock", ".search.json.new"}
    ):
        raise usage(
            f"{study.folder} has files, and is no study.", "Name a new folder with --study."
        )
    if before and (
        other := [key for key, value in asdict(before).items() if value != asdict(search)[key]]
    ):
        message = (
            f"{study.folder} holds a sweep that differs from this one in its {' and '.join(other)}."
        )
        raise usage(
            message,
            f"Repeat what {study.folder}/search.json says, or name a new folder with --study.",
        )


@contextlib.contextmanager
def _alone(study: Study) -> Iterator[None]:
    with (study.folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Lustre can be mounted without locks.
            if error.errno == errno.EWOULDBLOCK:
                raise usage(
                    f"Another `sweep` is at work in {study.folder}.", "Wait for it, or stop it."
                ) from None
        yield


def _text(trial: Trial, search: Search) -> str:
    values = " ".join(f"{name}={value}" for name, value in trial.parameters.items())
    outcome = f"failed: {trial.failure}" if trial.failure else f"{search.metric}={trial.value:g}"
    return f"{trial.number}, {values}, {outcome}"


class _Watch:
    def __init__(self, study: Study, search: Search) -> None:
        self._study, self._search, self._seen = study, search, set(study.finished())
        self._looked = time.monotonic()

    def now_and_then(self) -> None:
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            self.look()

    def look(self) -> None:
        self._looked = time.monotonic()
        for number in sorted(set(self._study.finished()) - self._seen):
            self._seen.add(number)
            say(f"Trial {_text(self._study.trial(number), self._search)}")


def _conclude(report: Report, study: Study, search: Search, left: list[int]) -> None:
    trials = [study.trial(number) for number in study.finished()]
    sign = -1 if search.maximize else 1
    best = min(
        (t for t in trials if t.value is not None),
        key=lambda t: sign * (t.value or 0),
        default=None,
    )
    report.fields.update(trials=[asdict(trial) for trial in trials], best=best and asdict(best))
    if best:
        report.print(f"Best of {len(trials)}: trial {_text(best, search)}")
    if failed := [trial for trial in trials if trial.failure]:
        message = (
            f"{len(failed)} of {len(trials)} trials failed, the first with: {failed[0].failure}."
        )
        remedy = f"See {study.folder}/{failed[0].number}.log. A failed trial is not run again."
        report.add([Problem("trials-failed", message, remedy, "warning" if best else "error")])
    if left:
        remedy = (
            "Run the same command again to resume. "
            f"If they were not killed, see {study.folder}/job-*."
        )
        report.add([Problem("unfinished", f"{len(left)} trials did not finish.", remedy)])
