"""Random histories hold the invariants of watcher.py and world.py.

`make test-simulation` plays many more. SEEDS=7 plays one again, and SEEDS=0-9999 a range.
"""

import os
import pprint

import pytest

from tests.simulation.histories import history, shrunk
from tests.simulation.world import World

_FIRST, _, _LAST = os.environ.get("SEEDS", "0-299").partition("-")
_SEEDS = range(int(_FIRST), int(_LAST or _FIRST) + 1)
_AT_A_TIME = 100


@pytest.mark.parametrize("start", range(0, len(_SEEDS), _AT_A_TIME))
def test_histories_hold_the_invariants(start, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    world = World(tmp_path, monkeypatch)

    def complaint(steps):
        try:
            world.play(steps)
        except AssertionError as error:
            return str(error)
        return None

    for seed in _SEEDS[start : start + _AT_A_TIME]:
        if complaint(history(seed)):
            steps = shrunk(history(seed), complaint)
            shown = pprint.pformat(steps, width=120)
            pytest.fail(f"Seed {seed}: {complaint(steps)}\n{shown}", pytrace=False)
