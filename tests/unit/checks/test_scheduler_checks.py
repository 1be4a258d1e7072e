"""Whether the scheduler can do its work, on simulated hosts."""

import pytest

from tests.support import finding


def validate(site, code):
    return site.run("validate", "--only", "scheduler.nodes,scheduler.partitions", code=code)


def test_a_dead_daemon_fails_before_the_scheduler_has_missed_it(fake):
    site = fake().deployed()
    validate(site, 0)
    site.hosts["node2"].remove("service:slurmd")
    found = finding(validate(site, 1), "scheduler.nodes")
    assert (found["hosts"], found["message"]) == (["node2"], "slurmd is not running.")


@pytest.mark.parametrize("state", ["down", "drain", "inact"])
def test_a_closed_partition_fails(fake, state):
    site = fake().deployed()
    site.scheduler.closed["short"] = state
    found = finding(validate(site, 1), "scheduler.partitions")
    assert found["message"] == f"No new job can run in short, which is {state}."


def test_a_partition_whose_nodes_are_all_drained_warns_and_the_remedy_names_them(fake):
    site = fake().deployed()
    site.scheduler.drain("node1", "fan")
    document = validate(site, 0)
    assert "No job can run in short" in finding(document, "scheduler.partitions", "warn")["message"]
    assert "'node1'" in finding(document, "scheduler.nodes", "warn")["remedy"]


@pytest.mark.parametrize("name", ["host.reachable", "scheduler.nodes"])
def test_only_takes_what_a_report_shows(fake, name):
    assert fake().deployed().run("validate", "--only", name, code=None)["problems"] == []
