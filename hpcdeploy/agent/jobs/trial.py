"""A trial's talks with Optuna.

They run with the Python of the job's environment, which has it.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import time
import warnings
from typing import Any

from hpcdeploy.agent.jobs import metric
from hpcdeploy.agent.jobs.pruning import Pruning
from hpcdeploy.agent.jobs.quoting import quoted
from hpcdeploy.agent.jobs.study import Parameter, Search, Study

STUDY = "sweep"
# On a trial of Optuna's, once it has all its parameters. One without it was cut short before it
# ran.
_NUMBER = "hpcdeploy_trial"
_LOOK_SECONDS = 0.2


def sampler(seed: int | None) -> Any:
    import optuna

    # The liar keeps trials that start together from trying the same point.
    return optuna.samplers.TPESampler(seed=seed, constant_liar=True)


def _open(study: Study, search: Search, number: int) -> tuple[Any, Any]:
    """Optuna's study, and its trial of that number if there is one."""
    import optuna
    from optuna.storages import journal

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore")
    # A journal, because SQLite's locks are not safe on NFS.
    storage = journal.JournalStorage(journal.JournalFileBackend(str(study.journal)))
    direction = "maximize" if search.maximize else "minimize"
    opened = optuna.create_study(
        storage=storage, study_name=STUDY, direction=direction, load_if_exists=True
    )
    return opened, next(
        (trial for trial in opened.trials if trial.user_attrs.get(_NUMBER) == number), None
    )


def _suggest(trial: Any, parameter: Parameter) -> None:
    if parameter.kind == "choice":
        trial.suggest_categorical(parameter.name, parameter.values)
    elif parameter.kind == "int":
        trial.suggest_int(parameter.name, *parameter.values)
    else:
        trial.suggest_float(parameter.name, *parameter.values, log=parameter.kind == "log")


def _sampled_point(study: Study, search: Search, opened: Any, number: int) -> dict[str, Any]:
    """For all seeds of a point. The sampler sees each earlier point once, with its mean."""
    import optuna
    from optuna.trial import TrialState

    points: dict[int, list[Any]] = {}
    for run in opened.trials:
        if _NUMBER in run.user_attrs:
            points.setdefault(search.point_of(run.user_attrs[_NUMBER]), []).append(run)
    means = optuna.create_study(sampler=opened.sampler, direction=opened.direction)
    names = [parameter.name for parameter in search.parameters]
    for runs in points.values():
        states = {run.state for run in runs}
        if len(runs) < len(search.seeds):
            states.add(TrialState.RUNNING)
        order = (TrialState.FAIL, TrialState.PRUNED, TrialState.RUNNING, TrialState.COMPLETE)
        state = min(states, key=order.index)
        is_whole = state == TrialState.COMPLETE
        point = optuna.trial.create_trial(
            state=state,
            value=statistics.fmean(run.value for run in runs) if is_whole else None,
            params={name: runs[0].params[name] for name in names},
            distributions={name: runs[0].distributions[name] for name in names},
        )
        means.add_trial(point)
    proposal = means.ask()
    for parameter in search.parameters:
        _suggest(proposal, parameter)
    return study.agree_on_point(search.point_of(number), proposal.params)


def _choose_sampler(study: Study, search: Search, opened: Any, number: int) -> None:
    from optuna.samplers import PartialFixedSampler, RandomSampler

    opened.sampler = sampler(None if search.seed is None else search.seed + number)
    if search.grid:
        opened.sampler = PartialFixedSampler(search.point(number), RandomSampler())
    elif search.seeds:
        point = _sampled_point(study, search, opened, number)
        seed = search.seeds[(number - 1) % len(search.seeds)]
        opened.sampler = PartialFixedSampler({**point, "seed": seed}, RandomSampler())


def ask(study: Study, search: Search, number: int) -> str:
    """A line of bash that exports the parameters.

    A trial that was cut short gets the same ones again.
    """
    opened, trial = _open(study, search, number)
    if not trial:
        _choose_sampler(study, search, opened, number)
        trial = opened.ask()
        for parameter in search.space:
            _suggest(trial, parameter)
        trial.set_user_attr(_NUMBER, number)
    return " ".join(
        ["export", *(f"TRIAL_{name}={quoted(str(value))}" for name, value in trial.params.items())]
    )


def _values(reader: metric.Reader, start: int) -> list[float]:
    values = []
    # What cannot be read fails the trial when it ends.
    with contextlib.suppress(ValueError):
        for text in reader.texts()[start:]:
            values.append(metric.number(text))
    return values


def follow(study: Study, search: Search, number: int, ranks: int) -> bool:
    """Until the process `ranks` has ended, or the trial is to be pruned. Says whether it is."""
    import optuna

    opened, frozen = _open(study, search, number)
    pruning = Pruning(optuna.trial.Trial(opened, frozen._trial_id))
    reader = search.reader()
    unfinished = ""
    with study.log(number).open(errors="replace") as log:
        while True:
            is_over = not os.path.exists(f"/proc/{ranks}")
            *lines, unfinished = (unfinished + log.read()).split("\n")
            for line in lines:
                reader.read(line)
            is_poor = bool(lines) and pruning.is_poor(_values(reader, pruning.steps))
            if is_over or is_poor:
                return not is_over and os.path.exists(f"/proc/{ranks}")
            time.sleep(_LOOK_SECONDS)


def tell(study: Study, search: Search, number: int) -> None:
    from optuna.trial import TrialState

    opened, frozen = _open(study, search, number)
    trial = study.outcome(number, frozen.params, search.reader())
    if trial.pruned:
        opened.tell(frozen.number, None, TrialState.PRUNED, skip_if_finished=True)
    else:
        state = TrialState.FAIL if trial.failure else TrialState.COMPLETE
        opened.tell(frozen.number, trial.value, state, skip_if_finished=True)
    study.finish(trial)
