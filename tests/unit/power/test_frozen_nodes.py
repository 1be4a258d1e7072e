"""Healing's power cycle, on simulated hosts."""

import pytest

from tests.unit.power.conftest import said, switched

MINUTE = 60
HOUR = 3600


def freeze(site, *names):
    for name in names:
        site.hosts[name].is_frozen = True


def test_a_frozen_node_gets_its_cycle_after_the_wait_and_returns_by_itself(site):
    job = site.scheduler.submit(3 * HOUR, "node1")
    site.clock.advance(1)
    freeze(site, "node1")
    site.clock.advance(19 * MINUTE)
    assert switched(site) == []
    site.clock.advance(5 * MINUTE)
    assert switched(site) == [("node1", "cycle")]
    assert site.scheduler.reasons() == {}
    assert (job.state, site.hosts["node1"].reboots) == ("RUNNING", 1)
    assert said(site, "cycled") == ["It is frozen, and gets one power cycle."]


def test_it_stays_out_if_it_fails_its_checks_afterwards(site):
    freeze(site, "node1")
    site.hosts["node1"].faults.add("mount-lost")
    site.clock.advance(HOUR)
    assert switched(site) == [("node1", "cycle")]
    assert site.scheduler.reasons()["node1"].startswith("storage.mounted")


def test_a_node_that_does_not_come_back_gets_no_second_cycle(site):
    site.hosts["node1"].boot_seconds = 10 * HOUR
    freeze(site, "node1")
    site.clock.advance(3 * HOUR)
    assert switched(site) == [("node1", "cycle")]


def test_the_brake_lets_one_boot_at_a_time(site):
    for name in ("node1", "node2"):
        site.hosts[name].boot_seconds = 10 * MINUTE
        freeze(site, name)
    site.clock.advance(28 * MINUTE)
    assert len(switched(site)) == 1
    assert said(site, "spared") == ["No power cycle. The brake allows 1 to reboot at once."]
    site.clock.advance(20 * MINUTE)
    assert (len(switched(site)), site.scheduler.reasons()) == (2, {})


@pytest.mark.parametrize("apart", [0, 4 * MINUTE])
def test_no_node_of_a_mass_outage_gets_one(site, apart):
    for name in ("node1", "node2", "node3"):
        freeze(site, name)
        site.clock.advance(apart)
    site.clock.advance(HOUR)
    assert switched(site) == []
    assert said(site, "spared") == ["No power cycle. Many nodes failed at once."] * 3


def test_none_gets_one_while_the_controller_hears_no_other_node(site):
    site.run("node drain", "node[2-6]", "--reason", "moving")
    freeze(site, *(f"node{number}" for number in range(1, 7)))
    site.clock.advance(HOUR)
    assert switched(site) == []
    assert "may be cut off" in said(site, "spared")[0]


def test_a_node_that_an_admin_has_drained_gets_none(site):
    freeze(site, "node1")
    site.clock.advance(10 * MINUTE)
    site.run("node drain", "node1", "--reason", "new firmware")
    site.clock.advance(HOUR)
    assert switched(site) == []


def test_a_node_whose_power_is_off_is_not_turned_on(site):
    site.hosts["node1"].has_power = False
    site.clock.advance(HOUR)
    assert (switched(site), said(site, "spared")) == ([], ["No power cycle. Its power is off."])


def test_a_node_that_only_slurm_does_not_hear_gets_none(site):
    site.hosts["node1"].stopped.add("slurmd")
    del site.hosts["node1"].files["/etc/slurm/health-check"]
    site.clock.advance(HOUR)
    assert switched(site) == []
    assert "still answers" in said(site, "spared")[0]


def test_none_comes_while_slurm_has_a_job_there(site):
    site.scheduler.timeout = 2 * HOUR
    site.scheduler.submit(3 * HOUR, "node1")
    site.clock.advance(1)
    site.scheduler.drain("node1", "Kill task failed")
    freeze(site, "node1")
    site.clock.advance(HOUR)
    assert switched(site) == []


@pytest.mark.parametrize(("address", "owner"), [("202", "node2"), ("199", "the controller")])
def test_a_wrong_address_cuts_no_other_machine(site, address, owner):
    head = site.hosts["head1"]
    wrong = head.text("/etc/slurm/bmcs.json").replace(".201", f".{address}")
    head.write("/etc/slurm/bmcs.json", wrong)
    freeze(site, "node1")
    site.clock.advance(HOUR)
    assert switched(site) == []
    assert said(site, "spared") == [f"No power cycle. Its `bmc.address` is that of {owner}."]


def test_a_bmc_that_is_silent_is_asked_again_later(site):
    site.hosts["node1"].bmc_answers = False
    freeze(site, "node1")
    site.clock.advance(HOUR)
    assert said(site, "spared") == ["No power cycle. Its BMC: it does not answer."]
    site.hosts["node1"].bmc_answers = True
    site.clock.advance(25 * MINUTE)
    assert switched(site) == [("node1", "cycle")]


def test_none_comes_unless_the_file_allows_reboots(site):
    site.edit(("reboot: true", "reboot: false"))
    site.apply("--yes")
    freeze(site, "node1")
    site.clock.advance(HOUR)
    assert switched(site) == []
