"""Whole runs on simulated hosts: what a failure holds back, the lock and the history."""

import pytest

from tests.fake.site import CLUSTER
from tests.support import changes, problem

NODES = ["node1", "node2", "node3"]


@pytest.mark.parametrize("kind", ["slurm", "pbs", "gridengine"])
def test_a_first_apply_leaves_nothing_to_do(fake, kind):
    site = fake(CLUSTER.replace("kind: slurm", f"kind: {kind}"))
    assert changes(site.apply(), status="done")["user:ada"] == ["head1", *NODES]
    assert site.run("plan", "--exit-code")["changes"] == []


def test_a_node_that_fails_holds_back_no_other_and_the_next_run_finishes_it(fake):
    site = fake()
    site.hosts["node2"].failing["user:ada"] = "useradd: cannot lock /etc/passwd"
    document = site.apply(code=1)
    assert "cannot lock /etc/passwd" in problem(document, "failed")["message"]
    assert changes(document, status="done")["service:slurmd"] == ["node1", "node3"]
    site.hosts["node2"].failing.clear()
    assert {host for change in site.apply()["changes"] for host in change["hosts"]} == {"node2"}


def test_nodes_wait_for_a_controller_that_fails(fake):
    site = fake()
    site.hosts["head1"].failing["service:slurmctld"] = "fatal"
    document = site.apply(code=1)
    assert changes(document, status="blocked")["service:slurmd"] == NODES
    assert "waits for the controller, head1" in problem(document, "blocked")["message"]


def test_a_second_admin_changes_nothing(fake):
    site = fake()
    site.hosts["head1"].lock_holder = "bo@laptop"
    assert "bo@laptop is changing test" in problem(site.apply(code=1), "locked")["message"]
    assert site.log == []


def test_rollback_brings_back_the_state_before_and_is_in_the_history(fake):
    site = fake().deployed()
    before = site.hosts["head1"].text("/etc/slurm/slurm.conf")
    site.edit(("max_time: 30m", "max_time: 45m"))
    site.apply()
    assert site.hosts["head1"].text("/etc/slurm/slurm.conf") != before
    site.run("rollback", "--no-validate")
    assert site.hosts["head1"].text("/etc/slurm/slurm.conf") == before
    entries = site.run("history")["entries"]
    assert [(entry["command"], entry["status"], entry["restores"]) for entry in entries] == [
        ("apply", "done", None),
        ("apply", "done", None),
        ("rollback", "done", 1),
    ]
