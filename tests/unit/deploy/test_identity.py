"""Hosts know whose they are, and a file that is not theirs changes nothing."""

import pytest

from tests.fake.host import SAVED_NAME, FakeHost
from tests.fake.site import CLUSTER
from tests.support import problem

ID = "/var/lib/hpcdeploy/test/id"
KEY = "secret:/etc/munge/munge.key"


def reinstall_the_controller(site):
    site.hosts["head1"] = FakeHost(site, site.cluster.hosts["head1"])
    site.scheduler.partitions = {}


def test_all_hosts_get_one_id_and_so_does_a_host_that_joins_later(fake):
    site = fake().deployed()
    site.edit(("node[1-3]", "node[1-4]"))
    site.apply()
    assert len({host.text(ID) for host in site.hosts.values()}) == 1


@pytest.mark.parametrize("flags", [(), ("--yes", "--limit", "head1")])
def test_a_reinstalled_controller_is_refused_while_nodes_remember_the_cluster(fake, flags):
    site = fake().deployed()
    reinstall_the_controller(site)
    refusal = problem(site.apply(*flags, code=2), "forgotten-nodes")
    assert "head1 has no record of node[1-3]" in refusal["message"]
    assert site.log == []


def test_a_controller_that_lost_only_the_schedulers_state_is_refused(fake):
    site = fake().deployed()
    del site.hosts["head1"].files[SAVED_NAME], site.hosts["head1"].services["slurmctld"]
    site.scheduler.answering = False
    assert "no saved state" in problem(site.apply("--yes", code=2), "forgotten-nodes")["message"]


def test_starting_afresh_takes_adopt_and_a_yes_and_keeps_the_id(fake):
    site = fake().deployed()
    reinstall_the_controller(site)
    question = problem(site.apply("--adopt", "scheduler", code=2), "confirm")
    assert "ends the jobs" in question["message"]
    site.apply("--adopt", "scheduler", "--yes")
    assert site.hosts["head1"].text(ID) == site.hosts["node1"].text(ID)


def test_a_restored_key_reaches_the_nodes_before_the_scheduler_starts(fake):
    site = fake().deployed()
    for node in ("node1", "node2", "node3"):
        site.hosts[node].files["/etc/munge/munge.key"].content = b"another key"
    site.hosts["head1"].remove("service:slurmctld")
    site.apply("--yes")
    assert site.log.index(("node3", KEY)) < site.log.index(("head1", "service:slurmctld"))


@pytest.mark.parametrize("scheduler", [CLUSTER[CLUSTER.index("scheduler:") :], ""])
def test_a_file_with_another_name_is_refused_whatever_the_flags(fake, scheduler):
    site = fake().deployed()
    site.edit(("name: test", "name: other"), (CLUSTER[CLUSTER.index("scheduler:") :], scheduler))
    document = site.apply("--yes", "--adopt", "scheduler,users", code=2)
    messages = [found["message"] for found in document["problems"]]
    assert "head1,node[1-3]: these hosts belong to the cluster test, not other." in messages
    assert site.log == []


def test_a_sites_own_slurm_is_not_adopted_under_another_name(fake):
    site = fake()
    site.hosts["head1"].write(SAVED_NAME, "old|1234")
    document = site.apply("--yes", "--adopt", "scheduler", code=2)
    assert problem(document, "other-cluster")["remedy"] == "Write `name: old`."


def test_a_host_of_another_cluster_of_the_same_name_is_refused(fake):
    site = fake().deployed()
    site.hosts["node2"].write(ID, "f" * 32)
    assert problem(site.apply("--yes", code=2), "other-cluster")["message"].startswith("node2:")


def test_hosts_that_have_records_and_no_id_are_taken_without_a_question(fake):
    site = fake().deployed()
    for host in site.hosts.values():
        del host.files[ID]
    site.edit(("max_time: 30m", "max_time: 45m"))
    site.apply()
    assert site.hosts["head1"].text(ID)
