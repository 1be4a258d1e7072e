"""Hosts that are deleted from the file, on simulated hosts."""

import pytest

from hpcdeploy.agent.probe.command import Output
from tests.support import changes, problem

KEY = "/etc/munge/munge.key"
SOURCE = "/var/lib/hpcdeploy/test/secrets/munge.key"
BOOT = "/proc/sys/kernel/random/boot_id"
DELETED = ("node[1-3]", "node[1-2]")


@pytest.fixture
def site(fake):
    site = fake().deployed()
    head = site.hosts["head1"]
    answer = head.answer

    def making_keys(question):
        if "/dev/urandom" not in getattr(question, "script", ""):
            return answer(question)
        head.write(SOURCE, "a new key", 0o600)
        return Output(0, "", "")

    head.answer = making_keys
    return site


def keys(site, *hosts):
    return {site.hosts[name].text(KEY) for name in hosts}


def test_it_loses_the_key_and_its_users_and_is_then_left_in_peace(site):
    site.edit(DELETED)
    assert changes(site.run("plan"))["command:retire"] == ["node3"]
    assert changes(site.apply("--yes"), status="done")["command:retire"] == ["node3"]
    node = site.hosts["node3"]
    assert (KEY in node.files, node.accounts["ada"].expiry_day) == (False, "1")
    assert {"slurmd", "munge"}.isdisjoint(node.services)
    node.reachable = False
    assert site.run("plan")["changes"] == []
    assert keys(site, "head1") != {"a new key"}


def test_it_keeps_all_while_a_job_runs_there_and_a_later_run_retires_it(site):
    site.scheduler.start_job("node3", seconds=600)
    site.edit(DELETED)
    site.apply("--yes", "--wait", "1m", code=1)
    assert KEY in site.hosts["node3"].files
    site.apply("--yes")
    assert KEY not in site.hosts["node3"].files


def test_a_failure_there_is_tried_again_though_the_last_file_lacks_the_host_too(site):
    site.hosts["node3"].failing[f"command:remove secret:{KEY}"] = "Read-only file system"
    site.edit(DELETED)
    site.apply("--yes", code=1)
    site.hosts["node3"].failing.clear()
    assert "takes users and the scheduler from node3" in site.apply("--yes")["consequences"]
    assert KEY not in site.hosts["node3"].files


@pytest.mark.parametrize("fate", ["unreachable", "another machine"])
def test_where_it_cannot_be_retired_the_key_changes_after_a_question(site, fate):
    site.hosts["node3"].reachable = fate != "unreachable"
    site.hosts["node3"].files.clear()
    site.edit(DELETED)
    assert "changes the munge key" in problem(site.apply(code=2), "confirm")["message"]
    assert problem(site.apply("--yes"), "not-retired")["severity"] == "warning"
    assert keys(site, "head1", "node1", "node2") == {"a new key"}
    assert site.run("plan")["changes"] == []


def test_a_machine_that_only_got_a_new_name_keeps_all(site):
    site.hosts["node3"].write(BOOT, "the same boot")
    site.hosts["node4"] = site.hosts["node3"]
    site.edit(("node[1-3]", "node[1-2,4]"))
    assert "command:retire" not in changes(site.run("plan"))


def test_a_host_that_was_retired_first_or_never_reached_needs_no_new_key(site):
    old = "  old: {hosts: node3, roles: [], addresses: {cluster: 192.0.2.13}}\n"
    site.edit(DELETED, ("users:", f"{old}users:"))
    site.apply("--yes")
    site.edit((old, ""), ("node[1-2]", "node[1-2,9]"))
    site.hosts["node3"].reachable = site.hosts["node9"].reachable = False
    site.apply("--yes", code=1)
    site.edit(("node[1-2,9]", "node[1-2]"))
    site.apply("--yes")
    assert keys(site, "head1") != {"a new key"}


def test_a_file_that_manages_neither_users_nor_the_scheduler_retires_nothing(site):
    site.edit(DELETED, ("users:", "manage: [base]\nusers:"))
    assert "command:retire" not in changes(site.run("plan"))
