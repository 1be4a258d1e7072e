"""Seeded random histories of a small cluster, and how to shrink one that fails."""

import random
from typing import NamedTuple

from tests.fake.healing import FAULTS, PEER_FAULTS

NODES = ("node1", "node2", "node3", "node4")
_KINDS = (*FAULTS, *PEER_FAULTS, "gpu-slow")
_COMMANDS = ("drain", "resume", "force", "reboot", "update", "validate", "apply")
_COMMANDS += ("power-off", "power-on", "power-cycle")
_COMMANDS += ("window", "cancel-window", "misses-apply")
# By how often each happens.
_STEPS = {
    "wait": 10,
    "fault": 8,
    "fault-everywhere": 1,
    "mend": 6,
    "mend-everywhere": 1,
    "job": 7,
    "job-fills-disk": 1,
    "blind": 1,
    "crash": 2,
    "silence": 1,
    "given-up": 1,
    "freeze": 1,
    "freeze-for-long": 2,
    "controller-is-cut-off": 1,
    "bmc-fails": 1,
    "power-off": 1,
    "power-on": 1,
    "power-cycle": 1,
    "slurmd-dies": 1,
    "unkillable": 1,
    "scontrol-drain": 1,
    "scontrol-down": 1,
    "scontrol-resume": 1,
    "slurm-stops": 1,
    "disk-fills": 1,
    "healer-stops": 1,
    "healer-is-killed": 2,
    "drain": 2,
    "resume": 4,
    "force": 1,
    "reboot": 2,
    "update": 1,
    "validate": 2,
    "window": 2,
    "cancel-window": 1,
}
# These plan the whole cluster, which takes far longer, so few histories have them.
_WITH_APPLY = _STEPS | {"apply": 6, "edit": 3, "drift": 3}
_WITH_ABSENCES = _STEPS | {"misses-apply": 10, "apply": 2}


class Step(NamedTuple):
    does: str
    node: str
    kind: str
    seconds: int
    # What happens while a command runs, each before its nth question or pause.
    meanwhile: tuple[tuple[int, "Step"], ...] = ()
    killed_at: int | None = None


def history(seed):
    dice = random.Random(seed)
    weights = {0: _WITH_APPLY, 25: _WITH_ABSENCES}.get(seed % 50, _STEPS)
    # A history with few kinds of step, faults and nodes reaches states that one with all does not.
    steps = {name: weight for name, weight in weights.items() if dice.random() < 0.6}
    steps |= {name: weights[name] for name in ("wait", "fault", "mend", "job")}
    if weights is _WITH_ABSENCES:
        steps["misses-apply"] = weights["misses-apply"]
    kinds = dice.sample(_KINDS, dice.randint(1, 3))
    nodes = dice.sample(NODES, dice.choice((1, 1, 2, 4)))

    def step(depth):
        (does,) = dice.choices(list(steps), list(steps.values()))
        made = Step(does, dice.choice(nodes), dice.choice(kinds), dice.choice((5, 20, 35, 70, 150)))
        if does not in _COMMANDS:
            return made
        count = dice.randint(0, 3) if depth < 2 else 0
        meanwhile = tuple((dice.randint(0, 12), step(depth + 1)) for _ in range(count))
        killed_at = dice.randint(0, 14) if dice.random() < 0.2 else None
        return made._replace(meanwhile=meanwhile, killed_at=killed_at)

    return [step(0) for _ in range(dice.randint(6, 16))]


def shrunk(steps, fails):
    """A history from which no step can be left out, and that still fails."""
    for smaller in _with_one_less(steps):
        if fails(smaller):
            return shrunk(smaller, fails)
    return steps


def _with_one_less(steps):
    for index, step in enumerate(steps):
        before, after = steps[:index], steps[index + 1 :]
        yield [*before, *after]
        for place in range(len(step.meanwhile)):
            meanwhile = (*step.meanwhile[:place], *step.meanwhile[place + 1 :])
            yield [*before, step._replace(meanwhile=meanwhile), *after]
        if step.killed_at is not None:
            yield [*before, step._replace(killed_at=None), *after]
