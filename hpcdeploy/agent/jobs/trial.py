"""A trial's talks with Optuna.

They run with the Python of the job's environment, which has it.
"""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from typing import Any

from hpcdeploy.agent.jobs import metric
from hpcdeploy.agent.jobs.quoting import quoted
from hpcdeploy.agent.jobs.study import Parameter, Search, Study

STUDY = "sweep"
# On a trial of Optuna's, once it has all its parameters. One without it was cut short before it
# ran.
_NUMBER = "hpcdeploy_trial"
_LOOK_SECONDS = 0.2
# A trial goes on while it is among this percentage of those that have finished.
_KEPT_PERCENT = 25
_TRIALS_FIRST = 3
# No trial is pruned in the first 1/n of its steps.
_WARM_UP = 10


def _open(study: Study, search: Search, number: int) -> tuple[Any, Any]:
    """Optuna's study, and its trial of that number if there is one."""
    import optuna
    from optuna.storages import journal

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore")
    # A journal, because SQLite's locks are not safe on NFS.
    storage = journal.JournalStorage(journal.JournalFileBackend(str(study.journal)))
    # The liar keeps trials that start together from trying the same point.
    sampler = optuna.samplers.TPESampler(
        seed=None if search.seed is None else search.seed + number, constant_liar=True
    )
    if search.grid:
        sampler = optuna.samplers.PartialFixedSampler(
            search.point(number), optuna.samplers.RandomSampler()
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
        for parameter in search.space:
            _suggest(trial, parameter)
        trial.set_user_attr(_NUMBER, number)
    return " ".join(
        ["export", *(f"TRIAL_{name}={quoted(str(value))}" for name, value in trial.params.items())]
    )


def _is_reported(step: int) -> bool:
    """The first 16, and then 8 for each doubling, so that a long trial keeps the journal short."""
    return step % (1 << max(step.bit_length() - 4, 0)) == 0


class Pruning:
    """Tells Optuna a running trial's values. The nth value that it prints is step n."""

    def __init__(self, study: Study, search: Search, number: int) -> None:
        import optuna

        self._study, frozen = _open(study, search, number)
        self._trial = optuna.trial.Trial(self._study, frozen._trial_id)
        self._reader = search.reader()
        self._steps = 0

    def is_poor(self, lines: list[str]) -> bool:
        import optuna

        for line in lines:
            self._reader.read(line)
        has_reported = False
        # What cannot be read fails the trial when it ends.
        with contextlib.suppress(ValueError):
            for text in self._reader.texts()[self._steps :]:
                self._steps += 1
                if _is_reported(self._steps):
                    self._trial.report(metric.number(text), self._steps)
                    has_reported = True
        if not has_reported:
            return False
        whole = self._study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        length = max((trial.last_step or 0 for trial in whole), default=0)
        # Near its end, stopping a trial would save little and lose its checkpoint.
        if self._steps >= length:
            return False
        self._study.pruner = optuna.pruners.PercentilePruner(
            _KEPT_PERCENT, _TRIALS_FIRST, n_warmup_steps=length // _WARM_UP
        )
        return bool(self._trial.should_prune())


def follow(study: Study, search: Search, number: int, ranks: int) -> bool:
    """Until the process `ranks` has ended, or the trial is to be pruned. Says whether it is."""
    pruning = Pruning(study, search, number)
    unfinished = ""
    with study.log(number).open(errors="replace") as log:
        while True:
            is_over = not os.path.exists(f"/proc/{ranks}")
            *lines, unfinished = (unfinished + log.read()).split("\n")
            is_poor = bool(lines) and pruning.is_poor(lines)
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
