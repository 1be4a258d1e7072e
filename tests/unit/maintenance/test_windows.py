"""Maintenance windows, and the end of a hold in a node's history."""

import pytest

from hpcdeploy.agent.healing import metrics
from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.maintenance import away
from hpcdeploy.maintenance.drains import Drains
from hpcdeploy.maintenance.outages import spans
from tests.fake.site import CLUSTER
from tests.support import problem


@pytest.fixture
def site(fake):
    return fake(CLUSTER + "healing: {reboot: true}\n").deployed()


def book(site, nodes="node[2-3]", at="1h"):
    return site.run("node drain", nodes, "--at", at, "--for", "2h", "--reason", "new fans, à 2")


def story(site, name):
    return [event["event"] for event in site.run("node history", name)["events"]]


def test_status_shows_a_window_ahead_and_only_jobs_that_end_before_it_start(site):
    start = timestamp(site.clock.time() + 3600)
    assert problem(book(site, at=start), "no-time-limit")["severity"] == "warning"
    status = site.run("status")
    (window,) = status["windows"]
    assert (window["hosts"], window["start"]) == (["node2", "node3"], start)
    assert (window["reason"], status["away"]) == ("new fans, à 2", [])
    short = site.scheduler.submit(600, "node2")
    long = site.scheduler.submit(7200, "node3")
    site.clock.advance(10)
    assert (short.state, long.state) == ("RUNNING", "PENDING")
    site.clock.advance(3 * 3600)
    assert long.state == "RUNNING"


def test_what_happens_in_a_window_is_no_fault(site):
    book(site)
    site.clock.advance(3700)
    site.hosts["node2"].reachable = False
    site.hosts["node3"].faults.add("gpu-lost")
    site.clock.advance(1800)
    status = site.run("status")
    assert status["away"] == ["node2", "node3"]
    assert not any(node["faults"] for node in status["nodes"])
    assert site.run("plan")["away"] == ["node2", "node3"]
    nodes = Drains(site.cluster, "head1").nodes()
    exported = "".join(metrics.lines(nodes, [], away.read_overview(site.cluster)))
    assert (exported.count('state="maintenance"'), "node_fault" in exported) == (2, False)
    assert problem(site.run("node resume", "node3", code=1), "in-window")

    site.hosts["node2"].reboot()
    site.hosts["node3"].faults.clear()
    site.clock.advance(7200)
    assert (site.scheduler.reasons(), site.hosts["node3"].reboots) == ({}, 0)
    assert story(site, "node2") == story(site, "node3") == ["drained", "resumed"]
    faults, outages = spans(site.hosts["head1"].healing.events)
    assert (faults, [outage.has_fault for outage in outages]) == ([], [False, False])


def test_a_fault_that_outlasts_the_window_is_one_from_then_on(site):
    book(site, "node3", "now")
    site.hosts["node3"].faults.add("mount-lost")
    site.clock.advance(7300)
    assert site.scheduler.reasons()["node3"].startswith("storage.mounted")
    assert story(site, "node3") == ["drained", "failed", "released"]


def test_a_window_is_cancelled_node_by_node(site):
    book(site, at="now")
    assert site.run("node drain", "node2", "--cancel")["cancelled"][0]["hosts"] == ["node2"]
    assert site.run("status")["away"] == ["node3"]
    site.run("node drain", "compute", "--cancel")
    assert site.run("status")["windows"] == []
    site.run("node drain", "compute", "--cancel", code=2)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--at", "1h"],
        ["--at", "2001-01-01", "--for", "1h"],
        ["--at", "18:00", "--for", "1h"],
        ["--at", "unlimited", "--for", "1h"],
        ["--for", "unlimited"],
        ["--for", "1h", "--cancel"],
    ],
)
def test_a_window_that_is_unclear_is_refused(site, flags):
    assert problem(site.run("node drain", "node3", *flags, code=2), "usage")
    assert site.scheduler.reservations == {}


def test_the_history_has_the_end_of_a_hold_while_a_fault_keeps_the_node_out(site):
    site.run("node drain", "node3", "--reason", "fan")
    site.hosts["node3"].faults.add("mount-lost")
    site.clock.advance(600)
    site.scheduler.resume("node3")
    site.clock.advance(60)
    assert story(site, "node3") == ["drained", "failed", "released"]
