"""sweep."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, replace

from hpcdeploy.agent.jobs import logs
from hpcdeploy.agent.jobs.conditions import as_before, conditions
from hpcdeploy.agent.jobs.placing import place
from hpcdeploy.agent.jobs.request import Placed, job_name
from hpcdeploy.agent.jobs.site import JobSite, usage
from hpcdeploy.agent.jobs.snapshot import close, left_behind
from hpcdeploy.agent.jobs.study import Search, Study, Trial
from hpcdeploy.agent.jobs.sweep import script, with_values
from hpcdeploy.agent.schedulers.interface import Array, Runner, Scheduler
from hpcdeploy.agent.users.arguments import request
from hpcdeploy.agent.users.preparing import check_environment, say, with_image, with_snapshot
from hpcdeploy.agent.users.submitting import await_job, show_script
from hpcdeploy.base import effects
from hpcdeploy.base.problems import Problem
from hpcdeploy.base.report import Report

# Slurm's default limit for an array.
_MOST_TASKS = 1000
_LOOK_SECONDS = 3
_LARGEST_GRID = 100_000


def sweep(report: Report, site: JobSite, runner: Runner, given: Namespace) -> None:
    folder = os.path.normpath(given.study or f"{given.name or job_name(given.command)}.sweep")
    report.fields.update(job_id=None, study=os.path.abspath(folder), trials=[], best=None)
    search = _search(given)
    study = Study(folder)
    count = min(given.trials or search.size, search.size) if search.grid else given.trials
    wanted = range(1, count + 1)

    def place_for(trials: list[int]) -> Placed:
        tasks = Array(len(trials), min(given.parallel, len(trials)), folder)
        return place(site, runner, request(given), tasks)

    def left() -> list[int]:
        return sorted(set(wanted) - set(study.finished()))

    first = (left() or list(wanted))[:_MOST_TASKS]
    placed = place_for(first)
    _check_optuna(placed)
    with_values(search)
    if site.shared and not (site.shares(folder) and site.shares(".")):
        raise usage(
            "A sweep and its study need shared storage.",
            f"Run it below {' or '.join(site.shared)}.",
        )
    _check_same(study, search)
    if before := study.conditions():
        placed = as_before(site, placed, given.snapshot, before)
    check_environment(report, site, placed)
    report.print_problems()
    if given.snapshot and (before or not given.dry_run):
        placed = with_snapshot(report, placed, before["snapshot"] if before else None)
    placed = with_image(report, site, placed, not given.no_https)
    if given.dry_run:
        return show_script(report, script(site, runner, placed, search, first))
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
            placed = replace(placed, shape=place_for(trials).shape)
            text = script(site, runner, placed, search, trials)
            job, log = runner.submit(text, placed.shape, waited_for=False)
            effects.changing()
            # A scheduler has a log for each task, and knows them itself.
            if not isinstance(runner, Scheduler):
                logs.remember(site.cluster, job, os.path.abspath(log))
            study.note_conditions(before or conditions(placed, given.snapshot))
            study.note_job(site.cluster, site.scheduler, job)
            report.fields["job_id"] = job
            say(
                f"Submitted job {job}, for {len(trials)} of {count} trials. "
                f"Their logs are in {folder}"
            )
            await_job(runner, job, watch.now_and_then)
            if set(trials) & set(left()):
                break
        watch.look()
        if placed.snapshot and (stayed := close(placed.snapshot.folder)):
            remedy = "Copy what you need before you delete the snapshot."
            report.add([Problem("results-left", left_behind(stayed), remedy, "warning")])
    _conclude(report, study, search, left())


def _search(given: Namespace) -> Search:
    parameters = sorted(given.param or [], key=lambda parameter: parameter.name)
    seeds = list(dict.fromkeys(given.seeds.split(","))) if given.seeds else []
    search = Search(
        given.command,
        parameters,
        given.metric,
        given.maximize,
        given.seed,
        pattern=given.metric_pattern,
        prune=given.prune,
        grid=given.grid or not parameters,
        seeds=seeds,
    )
    if not search.space:
        raise usage("There is nothing to search.", "Give --param or --seeds.")
    if not search.grid:
        if not given.trials:
            raise usage("The number of trials is missing.", "Give --trials or --grid.")
        if seeds and given.trials % len(seeds):
            message = f"Each point takes {len(seeds)} trials, one for each seed."
            whole = search.point_of(given.trials) * len(seeds)
            raise usage(message, f"Give a multiple of that, such as --trials {whole}.")
    elif endless := [one.name for one in parameters if one.kind in ("float", "log")]:
        message = f"A grid cannot try every value of {endless[0]}."
        raise usage(message, f"List them, as in {endless[0]}=choice:0.1,0.01.")
    elif any(one.points[_LARGEST_GRID:] for one in parameters) or search.size > _LARGEST_GRID:
        raise usage(f"The grid has over {_LARGEST_GRID:,} points.", "Use --trials, without --grid.")
    return search


def _check_optuna(placed: Placed) -> None:
    message = f"A sweep needs Optuna, and {placed.software} lacks it."
    if placed.software.is_own and not (placed.python and placed.python.find("optuna")):
        raise usage(message, "Activate the environment, and install optuna 4 or later in it.")
    if not placed.software.may_have("optuna"):
        raise usage(message, "Have `optuna` put in its `packages`.")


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
    values = [f"{name}={value}" for name, value in trial.parameters.items()]
    if trial.pruned:
        outcome = f"pruned{f' after {trial.steps} values' if trial.steps else ''}"
    elif trial.failure:
        outcome = f"failed: {trial.failure}"
    else:
        outcome = f"{'value' if search.pattern else search.metric}={trial.value:g}"
    return ", ".join(filter(None, [str(trial.number), " ".join(values), outcome]))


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


def _means(trials: list[Trial], search: Search) -> list[Trial]:
    """Of each point that has a value for every seed, under the number of its first trial."""
    points: dict[int, list[Trial]] = {}
    for trial in trials:
        points.setdefault(search.point_of(trial.number), []).append(trial)
    return [
        Trial(
            runs[0].number,
            {name: value for name, value in runs[0].parameters.items() if name != "seed"},
            statistics.fmean(run.value or 0 for run in runs),
        )
        for runs in points.values()
        if len(runs) == len(search.seeds)
    ]


def _conclude(report: Report, study: Study, search: Search, left: list[int]) -> None:
    trials = [study.trial(number) for number in study.finished()]
    sign = -1 if search.maximize else 1
    whole = [trial for trial in trials if trial.value is not None and not trial.pruned]
    means = _means(whole, search) if search.seeds else whole
    best = min(means, key=lambda trial: sign * (trial.value or 0), default=None)
    report.fields.update(trials=[asdict(trial) for trial in trials], best=best and asdict(best))
    if best:
        mean = f" (the mean of {len(search.seeds)} seeds)" if search.seeds else ""
        report.print(f"Best of {len(trials)}: trial {_text(best, search)}{mean}")
    elif whole:
        message = "No point has a value for every seed."
        report.add([Problem("seeds-missing", message, f"See the trials in {study.folder}.")])
    if failed := [trial for trial in trials if trial.failure]:
        message = (
            f"{len(failed)} of {len(trials)} trials failed, the first with: {failed[0].failure}."
        )
        remedy = (
            f"See {study.folder}/{failed[0].number}.log. "
            "A failed trial is not run again. To start anew, name a new folder with --study."
        )
        report.add([Problem("trials-failed", message, remedy, "warning" if best else "error")])
    if left:
        remedy = (
            "Run the same command again to resume. "
            f"If they were not killed, see {study.folder}/job-*."
        )
        report.add([Problem("unfinished", f"{len(left)} trials did not finish.", remedy)])
