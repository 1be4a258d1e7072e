"""Changes that would harm jobs, on simulated hosts."""

import pytest

from tests.fake.site import CLUSTER

NODES = ["node1", "node2", "node3"]
LINKS = "command:links"


@pytest.fixture(params=["slurm", "pbs", "gridengine"])
def site(request, fake):
    """Every node needs a change that no job survives."""
    site = fake(CLUSTER.replace("kind: slurm", f"kind: {request.param}")).deployed()
    for name in NODES:
        site.hosts[name].remove(LINKS)
    return site


def test_each_node_is_drained_changed_and_resumed_and_the_busy_one_goes_last(site):
    site.scheduler.start_job("node1", seconds=3600)
    site.apply("--yes")
    steps = [step for step in site.log if step[1] in ("drain", LINKS, "resume")]
    assert steps == [
        (name, step) for name in ("node2", "node3", "node1") for step in ("drain", LINKS, "resume")
    ]
    assert site.under_jobs == []
