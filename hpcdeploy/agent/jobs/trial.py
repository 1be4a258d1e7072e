"""A trial's two talks with Optuna.

They run with the Python of the job's environment, which has it.
"""

from __future__ import annotations

from typing import Any

from hpcdeploy.agent.jobs.script import quoted
from hpcdeploy.agent.jobs.study import Parameter, Search, Study, Trial

STUDY = "sweep"
# On a trial of Optuna's, once it has all its parameters. One without it was cut short before it
# ran.
_NUMBER = "hpcdeploy_trial"


def _open(study: Study, search: Search, number: int) -> tuple[Any, Any]:
    """Optuna's study, and its trial of that number if there is one."""
    import optuna
    from optuna.storages import journal

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # A journal, because SQLite's locks are not safe on NFS.
    storage = journal.JournalStorage(journal.JournalFileBackend(str(study.journal)))
    # The liar keeps trials that start together from trying the same point.
    sampler = optuna.samplers.TPESampler(
        seed=None if search.seed is None else search.seed + number, constant_liar=True
    )
    direction = "maximize" if search.maximize else "minimize"
    opened = optuna.create_study(
        storage=storage, sampler=sampler, study_name=STUDY, direction=direction, load_if_exists=True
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


def ask(study: Study, search: Search, number: int) -> str:
    """A line of bash that exports the parameters.

    A trial that was cut short gets the same ones again.
    """
    opened, trial = _open(study, search, number)
    if not trial:
        trial = opened.ask()
        for parameter in search.parameters:
            _suggest(trial, parameter)
        trial.set_user_attr(_NUMBER, number)
    return " ".join(
        ["export", *(f"TRIAL_{name}={quoted(str(value))}" for name, value in trial.params.items())]
    )


def tell(study: Study, search: Search, number: int) -> None:
    from optuna.trial import TrialState

    opened, trial = _open(study, search, number)
    value, failure = study.outcome(number, search.metric)
    opened.tell(
        trial.number,
        value,
        TrialState.FAIL if failure else TrialState.COMPLETE,
        skip_if_finished=True,
    )
    study.finish(Trial(number, trial.params, value, failure))
