"""Decides which trials of a sweep are stopped early: successive halving, with a second chance.

Optuna's own pruners rank trials by their values alone, and so stop the one that is behind but
gaining fast. benchmarks/pruning.py measures this rule.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

# The shares of a whole trial's steps at which a trial is judged.
_RUNGS = (1 / 8, 1 / 4, 1 / 2)
# One in this many goes on by its value, and as many by its forecast.
_ONE_IN = 4
_Curve = Mapping[int, float]


def _is_reported(step: int) -> bool:
    """The first 16, and then 8 for each doubling, so that a long trial keeps the journal short."""
    return step % (1 << max(step.bit_length() - 4, 0)) == 0


def _rungs(length: int) -> set[int]:
    firsts = (math.ceil(length * share) for share in _RUNGS)
    return {next(filter(_is_reported, range(first, 2 * first))) for first in firsts}


def _forecast(curve: _Curve, step: int, length: int) -> float:
    """Its last value, if each doubling of the steps changes it as much as the latest did."""
    change = curve[step] - curve.get((step + 1) // 2, curve[step])
    return curve[step] + change * math.log2(length / step)


def _leads(own: float, everyone: Sequence[float], sign: int) -> bool:
    ahead = sum(sign * value < sign * own for value in everyone)
    return math.isfinite(own) and ahead < len(everyone) // _ONE_IN


def is_behind(own: _Curve, others: Sequence[_Curve], step: int, length: int, sign: int) -> bool:
    """`sign` is 1 if less is better, and else -1."""
    curves = [curve for curve in (own, *others) if step in curve]
    values = [curve[step] for curve in curves]
    forecasts = [_forecast(curve, step, length) for curve in curves]
    return len(curves) >= _ONE_IN and not (
        _leads(values[0], values, sign) or _leads(forecasts[0], forecasts, sign)
    )


class Pruning:
    """Tells Optuna a running trial's values. Its nth value is step n."""

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        self._curve: dict[int, float] = {}
        self._unreported: list[float] = []
        self.steps = 0

    def is_poor(self, values: Sequence[float]) -> bool:
        """`values` are those that came since the last call."""
        reported = set()
        for value in values:
            self.steps += 1
            self._unreported.append(value)
            if _is_reported(self.steps):
                # The loss of a single batch is too noisy to judge by.
                self._curve[self.steps] = sum(self._unreported) / len(self._unreported)
                self._unreported.clear()
                self._trial.report(self._curve[self.steps], self.steps)
                reported.add(self.steps)
        if not reported:
            return False
        study = self._trial.study
        others = [
            trial
            for trial in study.get_trials(deepcopy=False)
            if trial.number != self._trial.number and trial.state.name != "FAIL"
        ]
        whole = (trial.last_step or 0 for trial in others if trial.state.name == "COMPLETE")
        length = max(whole, default=0)
        # Near its end, stopping a trial would save little and lose its checkpoint.
        if self.steps >= length or not (rungs := reported & _rungs(length)):
            return False
        curves = [trial.intermediate_values for trial in others]
        sign = -1 if study.direction.name == "MAXIMIZE" else 1
        return is_behind(self._curve, curves, max(rungs), length, sign)
