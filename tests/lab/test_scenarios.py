"""The stories of tests/scenarios.py, on a real Slurm."""

import pytest

from tests.lab.harness import Lab
from tests.lab.healing import Driver
from tests.scenarios import CLUSTER, SCENARIOS
from tests.support import needs_root

pytestmark = [needs_root, pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("scenarios"), CLUSTER) as lab:
        lab.json("apply")
        yield Driver(lab)


@pytest.mark.parametrize("story", SCENARIOS, ids=lambda story: story.__name__)
def test_scenario(story, cluster):
    cluster.forget()
    story(cluster)
    assert cluster.reasons() == {}
