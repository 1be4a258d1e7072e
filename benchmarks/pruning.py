"""What `sweep --prune` saves, and what it costs in the best value.

Sweeps of two parameters are simulated with the real Optuna and the real rule, with 4 or 8 trials at
once. The rule was chosen on other curves than these. No figure depends on the machine's speed.
"""

import heapq
import statistics

import numpy as np
import optuna

from hpcdeploy.agent.jobs.pruning import Pruning
from hpcdeploy.agent.jobs.trial import sampler

TRIALS = 40
SEEDS = 10
STEPS = 48
AS_GOOD = 1.02
TIME = np.arange(1, STEPS + 1) / STEPS
INPUTS = np.random.default_rng(0).normal(size=(768, 6))
TARGETS = np.sin(INPUTS[:, :3] * INPUTS[:, 3:]).sum(1) + np.random.default_rng(1).normal(
    0, 0.3, 768
)


def network(x, y, random):
    """Real training, with a cosine schedule. It searches the learning rate and the weight decay."""
    first, second = random.normal(0, 0.4, (7, 32)), np.zeros(32)
    inputs = np.c_[INPUTS, np.ones(len(INPUTS))]
    losses = []
    for rate in 10 ** (2.5 * x - 2.5) * (1 + np.cos(np.pi * TIME)) / 2:
        for batch in random.integers(512, size=(8, 32)):
            hidden = np.maximum(inputs[batch] @ first, 0)
            error = (hidden @ second - TARGETS[batch]) / 32
            back = np.outer(error, second) * (hidden > 0)
            second = second - rate * (hidden.T @ error + 10 ** (4 * y - 5) * second)
            first = first - rate * (inputs[batch].T @ back + 10 ** (4 * y - 5) * first)
        losses.append(np.mean((np.maximum(inputs[512:] @ first, 0) @ second - TARGETS[512:]) ** 2))
    return np.nan_to_num(losses, nan=1e6).clip(max=1e6)


def _floor(x, y):
    return 1 + 2 * abs(x - 0.35) ** 1.5 + np.sin(3 * (y - 0.7)) ** 2 / 2


def noisy(x, y, random):
    return (_floor(x, y) + 3 * np.exp(-8 * TIME)) * random.lognormal(0, 0.03, STEPS)


def overfitting(x, y, random):
    """Large models learn first, and then get worse."""
    curve = 2 - x + 2 * np.exp(-TIME * (4 + 12 * x)) + 2 * x**2 * (0.2 + abs(y - 0.6)) * TIME**2
    return curve * random.lognormal(0, 0.005, STEPS)


def warm_up(x, y, random):
    """Each trial starts late by chance, after up to a tenth of its steps."""
    started = (TIME - random.uniform(0, 0.1)).clip(0)
    return _floor(x, y) + (3 - _floor(x, y)) / (1 + 30 * started) + random.normal(0, 0.005, STEPS)


def best_start_last(x, y, random):
    """The best trials learn nothing for a third of their steps."""
    delay = 0.45 / _floor(x, y) ** 2
    learnt = 1 / (1 + np.exp(-30 * (TIME - delay)))
    return 3 - (3 - _floor(x, y)) * learnt + random.normal(0, 0.005, STEPS)


def sweep(family, seed, prune):
    """Gives the best value, and the share of all steps that it ran."""
    study = optuna.create_study()
    running, curves = [], []

    def start(now):
        study.sampler = sampler(seed * TRIALS + len(curves))
        trial = study.ask()
        random = np.random.default_rng([seed, trial.number])
        curves.append(family(*(trial.suggest_float(name, 0, 1) for name in "xy"), random))
        pace = random.uniform(0.8, 1.2)
        heapq.heappush(running, (now + pace, trial.number, 1, pace, Pruning(trial)))

    for _ in range(8 if seed % 2 else 4):
        start(0)
    steps = 0
    while running:
        now, number, step, pace, pruning = heapq.heappop(running)
        value = float(curves[number][step - 1])
        is_poor = prune and pruning.is_poor([value])
        steps += 1
        if step == STEPS:
            study.tell(number, value)
        elif is_poor:
            study.tell(number, state=optuna.trial.TrialState.PRUNED)
        else:
            heapq.heappush(running, (now + pace, number, step + 1, pace, pruning))
            continue
        if len(curves) < TRIALS:
            start(now)
    return study.best_value, steps / (TRIALS * STEPS)


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    np.seterr(all="ignore")
    print(f"{'Curves':16} Steps: mean, most   Best value / full sweep's: median, worst   Within 2%")
    for family in (network, noisy, overfitting, warm_up, best_start_last):
        values, shares = zip(*(sweep(family, seed, True) for seed in range(SEEDS)), strict=True)
        ratios = [value / sweep(family, seed, False)[0] for seed, value in enumerate(values)]
        print(
            f"{family.__name__:16} {statistics.mean(shares):11.0%} {max(shares):5.0%}"
            f"{statistics.median(ratios):36.3f} {max(ratios):6.3f}"
            f"{sum(ratio <= AS_GOOD for ratio in ratios):6} of {SEEDS}",
            flush=True,
        )


if __name__ == "__main__":
    main()
