"""Seeded histories of dead, slow and cut-off hosts, under the controller's look for dead nodes."""

import math
import random
from typing import NamedTuple

import pytest

from hpcdeploy.agent.schedulers.interface import SchedulerError
from hpcdeploy.agent.watch import dead_nodes
from hpcdeploy.agent.watch.pulse import Beat
from hpcdeploy.agent.watch.senses import SlurmNode, WatchedJob

# In these, a host does not answer the controller. A slow host's kernel does.
_SILENCING = ("dead", "cable", "switch", "controller's cable")
_OF_THE_CONTROLLER = ("controller's cable", "controller pauses", "no storage", "no slurmctld")


class Trouble(NamedTuple):
    kind: str
    hosts: tuple[str, ...]
    start: float
    end: float = math.inf


class Site:
    """In the place of `Senses`. Each node has one watched job, and the shared ones another."""

    def __init__(self, count, troubles, shared=()):
        self.names = [f"n{number}" for number in range(1, count + 1)]
        self.troubles = troubles
        self.shared = shared
        self.time = 0
        # When each was set down.
        self.down = {}

    def play(self):
        while self.time < 250:
            self.sleep(dead_nodes.TICK_SECONDS)
            dead_nodes.look(self)
        return self.down

    def has(self, kinds, host=None, at=None):
        at = self.time if at is None else at
        return [
            one
            for one in self.troubles
            if one.kind in kinds
            and one.start <= at < one.end
            and (host in one.hosts or one.kind in _OF_THE_CONTROLLER)
        ]

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds
        self.time = max([self.time, *(one.end for one in self.has(["controller pauses"]))])

    def log(self, text):
        pass

    def _up(self):
        if self.has(["no slurmctld"]):
            raise SchedulerError("Unable to contact slurm controller")
        return [name for name in self.names if name not in self.down]

    def watched_jobs(self):
        return [WatchedJob(f"of {name}", 2001, [name]) for name in self._up()]

    def jobs_on(self, host):
        return [f"of {host}", *["another"] * (host in self.shared)] if host in self._up() else []

    def nodes(self):
        up = self._up()
        return {n: SlurmNode(n, 6818, "mixed" if n in up else "down*", "") for n in self.names}

    def answers(self, nodes):
        found = {name: not self.has(_SILENCING, name) for name in nodes}
        self.sleep(0 if all(found.values()) else 3)
        return found

    def last_beat(self, job):
        if self.has(["no storage"]):
            return None
        # Behind a switch that has failed, a host has lost its storage too.
        stopped = self.has(["dead", "slow", "switch"], job.hosts[0])
        return Beat(job.hosts[0], min([self.time, *(one.start for one in stopped)]) // 2)

    def set_down(self, host, jobs):
        assert (host in self._up(), jobs) == (True, [f"of {host}"])
        self.down[host] = self.time


@pytest.mark.parametrize(("shared", "least"), [((), 20), (("n2",), 30)])
@pytest.mark.parametrize("start", range(20, 31))
def test_a_dead_node_is_set_down_in_good_time_and_later_if_it_has_other_jobs(shared, least, start):
    down = Site(4, [Trouble("dead", ("n2",), start)], shared).play()
    assert list(down) == ["n2"]
    assert least <= down["n2"] - start <= least + dead_nodes.TICK_SECONDS + 3


@pytest.mark.parametrize(
    ("count", "troubles"),
    [
        (4, [Trouble("slow", ("n2",), 5)]),
        (4, [Trouble("cable", ("n2",), 5)]),
        (4, [Trouble("dead", ("n2",), 5, 24)]),
        (4, [Trouble("dead", ("n2",), 5), Trouble("no storage", (), 0)]),
        (40, [Trouble("switch", ("n1", "n2", "n3"), 5)]),
        (1, [Trouble("dead", ("n1",), 5)]),
        (2, [Trouble("controller's cable", (), 5), Trouble("slow", ("n1", "n2"), 5)]),
    ],
)
def test_a_node_that_may_live_is_left_to_slurm(count, troubles):
    assert Site(count, troubles).play() == {}


def test_a_pause_of_the_controller_is_no_silence_of_a_node():
    blips = [Trouble("dead", ("n2",), start, start + 10) for start in (8, 98)]
    assert Site(4, [*blips, Trouble("controller pauses", (), 14, 100)]).play() == {}


def _history(dice):
    names = [f"n{number}" for number in range(1, dice.choice((2, 4, 12)) + 1)]
    kinds = ["dead", "dead", "slow", "cable", *_OF_THE_CONTROLLER, *["switch"] * (len(names) > 2)]
    troubles = []
    for kind in dice.choices(kinds, k=dice.randint(1, 5)):
        start = dice.uniform(0, 100)
        hosts = tuple(names[:3]) if kind == "switch" else (dice.choice(names),)
        seconds = math.inf if kind == "dead" else dice.choice((5, 15, 40, 100))
        troubles.append(Trouble(kind, hosts, start, start + seconds))
    return Site(len(names), troubles, dice.sample(names, len(names) // 2))


def test_only_a_node_that_gives_no_sign_of_life_is_set_down():
    set_down = 0
    for seed in range(2000):
        site = _history(random.Random(seed))
        for host, at in site.play().items():
            set_down += 1
            # Nothing tells a dead host from a lone one that is cut off, and cannot write either.
            is_slow = site.has(["cable"], host, at - 3) and site.has(["slow"], host, at - 3)
            is_lone = any(site.down.get(name, at) < at for name in site.names[:3])
            is_mute = is_slow or (is_lone and site.has(["switch"], host, at - 3))
            assert site.has(["dead"], host, at) or is_mute, f"Seed {seed}: {host}, {site.troubles}"
            assert not site.has(["controller's cable"], at=at - 3), f"Seed {seed}"
    assert set_down > 500
