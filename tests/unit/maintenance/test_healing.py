"""Healing and the commands that act on nodes, together on simulated hosts."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from hpcdeploy.agent.healing import record, reports
from hpcdeploy.agent.healing.observations import NodeReport
from hpcdeploy.agent.healing.record import Fault
from hpcdeploy.agent.health import events
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe import system
from hpcdeploy.maintenance.culprits import culprits, drain_culprits
from hpcdeploy.maintenance.drains import Drains
from tests.fake import healing
from tests.fake.scheduler import FakeNode
from tests.fake.site import CLUSTER
from tests.support import finding, problem

INTERVAL = 300
NODES = ["node1", "node2", "node3"]
RECORDS = "/var/lib/hpcdeploy/test/nodes.json"
WRITES = "net.rdma.writes"


@pytest.fixture
def site(fake):
    return fake(CLUSTER + "healing: {reboot: true}\n").deployed()


def validate_and_drain(site):
    results = healing.quick_results(site, NODES, [WRITES])
    return drain_culprits(Drains(site.cluster, "head1"), culprits(results, set(NODES))[0])


def test_healing_is_on_by_default_and_can_be_turned_off(site):
    assert site.run("status")["healing"]["state"] == "on"
    site.edit(("kind: slurm", "kind: slurm\n  health_check: off"))
    site.apply("--yes")
    assert site.run("status")["healing"]["state"] == "off"
    assert "Prolog=" not in site.hosts["head1"].text("/etc/slurm/slurm.conf")


def test_turning_healing_off_waits_for_no_job(site):
    site.scheduler.start_job("node1", seconds=3600)
    site.edit(("kind: slurm", "kind: slurm\n  health_check: off"))
    assert not any(change["drains"] for change in site.run("plan")["changes"])


@pytest.mark.parametrize(
    ("host", "script"), [("node1", "health-check"), ("head1", "controller-epilog")]
)
def test_turning_healing_off_takes_no_script_from_a_job_that_starts_meanwhile(site, host, script):
    site.edit(("kind: slurm", "kind: slurm\n  health_check: off"))
    site.apply("--yes")
    assert f"/etc/slurm/{script}" in site.hosts[host].files
    assert "/etc/systemd/system/hpcdeploy-dead-nodes.timer" not in site.hosts["head1"].files
    assert site.run("plan")["changes"] == []


def test_a_host_that_leaves_loses_the_scripts_that_stayed(site):
    site.edit(("kind: slurm", "kind: slurm\n  health_check: off"))
    site.apply("--yes")
    site.edit(("node[1-3]", "node[1-2]"))
    site.apply("--yes")
    assert "/etc/slurm/health-check" not in site.hosts["node3"].files


def test_a_node_that_is_not_ours_gets_no_prolog_by_default(fake):
    site = fake(CLUSTER.replace("cpus: 2,", "manage: [base], cpus: 2,"))
    assert site.cluster.health_interval == 0


def test_a_fault_outlasts_a_reboot_that_timed_out_and_was_run_again(site):
    site.scheduler.start_job("node1", seconds=3600)
    site.hosts["node1"].faults.add("slow-writes")
    assert validate_and_drain(site) == ["node1"]
    site.run("node reboot", "node1", "--yes", "--wait", "3s", code=1)
    assert site.run("node reboot", "node1", "--yes")["rebooted"] == ["node1"]
    site.clock.advance(3 * INTERVAL)
    assert site.scheduler.reasons()["node1"].startswith(WRITES)


@pytest.mark.parametrize("kind", ["slurm", "pbs", "gridengine"])
def test_a_check_that_was_not_run_again_resumes_no_node(fake, kind):
    site = fake(CLUSTER.replace("kind: slurm", f"kind: {kind}")).deployed()
    node = site.hosts["node1"]
    node.faults.add("slow-writes")
    validate_and_drain(site)
    node.faults.clear()
    node.unjudged.add(WRITES)
    refused = site.run("node resume", "node1", code=1)
    assert (refused["resumed"], finding(refused, WRITES, "skip")["hosts"]) == ([], ["node1"])
    node.unjudged.clear()
    assert site.run("node resume", "node1")["resumed"] == ["node1"]
    assert site.scheduler.reasons() == {}


def test_validate_adds_its_fault_to_the_hold_of_a_node_that_is_down(site):
    site.scheduler.nodes["node1"].down = True
    site.scheduler.nodes["node1"].reason = "fan"
    for name in ("node1", "node2"):
        site.hosts[name].faults.add("slow-writes")
    assert validate_and_drain(site) == ["node2"]
    first = site.run("status")["nodes"][0]
    assert (first["reason"], [fault["check"] for fault in first["faults"]]) == ("fan", [WRITES])


def test_a_check_that_no_node_of_the_kind_has_ever_passed_drains_within_the_brake(fake):
    site = fake()
    for name in NODES:
        site.hosts[name].faults.add("gpu-ecc")
    site.deployed().clock.advance(INTERVAL)
    assert len(site.scheduler.reasons()) == 1
    site.hosts["node3"].faults.clear()
    site.clock.advance(3 * INTERVAL)
    assert list(site.scheduler.reasons()) == ["node1", "node2"]


def test_with_a_full_disk_on_the_controller_nodes_leave_and_none_returns(site):
    controller = site.hosts["head1"].healing
    controller.disk_is_full = True
    site.hosts["node1"].faults.add("gpu-ecc")
    site.hosts["node2"].faults.add("gpu-hot")
    site.clock.advance(INTERVAL + 20)
    assert "No space left" in problem(site.run("status", code=1), "healer-stopped")["message"]
    assert "No space left" in controller.journal[-1]
    site.hosts["node1"].faults.clear()
    site.clock.advance(2 * INTERVAL)
    assert list(site.scheduler.reasons()) == ["node1", "node2"]
    controller.disk_is_full = False
    site.clock.advance(2 * INTERVAL)
    assert list(site.scheduler.reasons()) == ["node2"]


def test_broken_records_are_an_error_and_are_left_as_they_are(site):
    site.hosts["head1"].write(RECORDS, "{")
    site.clock.advance(20)
    assert "Move it away" in problem(site.run("status", code=1), "node-record")["message"]
    assert site.hosts["head1"].text(RECORDS) == "{"


def test_a_node_whose_checks_are_not_heard_of_is_not_fine(site):
    del site.hosts["node2"].files["/etc/slurm/health-check"]
    site.clock.advance(4 * INTERVAL)
    assert "node2" in problem(site.run("status", code=1), "unchecked")["message"]


def test_a_host_that_cannot_be_read_is_not_said_to_have_no_drift(site):
    def unreadable(question):
        raise OSError("Input/output error")

    site.hosts["node2"].answers[system.ReadFile] = unreadable
    document = site.run("status", code=1)
    assert (document["drift"]["unknown"], bool(problem(document, "unreadable"))) == (
        ["node2"],
        True,
    )


def test_an_apply_waits_for_a_reboot_that_healing_has_begun(site):
    node = site.hosts["node1"]
    node.faults.add("gpu-xid")
    site.clock.advance(2 * INTERVAL + 40)
    assert record.loads(site.hosts["head1"].text(RECORDS))["node1"].claim.work == "healing"
    site.edit(("ada: {uid: 2001}", "ada: {uid: 2001}\n  lin: {uid: 2002}"))
    site.apply("--yes")
    own = [step for host, step in site.log if host == "node1"]
    assert own.index("reboot") < own.index("user:lin")


@pytest.mark.parametrize(("hours", "rebooted"), [(1, ["node1"]), (25, NODES)])
def test_a_reboot_goes_on_with_an_earlier_one_only_for_a_day(fake, hours, rebooted):
    site = fake(CLUSTER.replace("kind: slurm", "kind: slurm\n  health_check: off")).deployed()
    site.scheduler.start_job("node1", seconds=1800)
    site.run("node reboot", "compute", "--yes", "--wait", "3s", code=1)
    site.clock.advance(hours * 3600)
    assert sorted(site.run("node reboot", "compute", "--yes")["rebooted"]) == rebooted


def test_a_thousand_reports_of_one_fault_take_one_command(site):
    names = [f"n{number}" for number in range(1000)]
    rules = site.hosts["head1"].files["/etc/slurm/healing.json"]
    rules.content = rules.content.replace(b"node[1-3]", b"n[0-999]")
    site.scheduler.partitions = {"batch": names}
    site.scheduler.nodes = {name: FakeNode() for name in names}
    for name in names:
        report = NodeReport(1, "boot", "kind", failed=(Fault("gpu.ecc", f"GPU of {name}."),))
        site.scheduler.run(reports.writing(name, reports.Extra("", report)).script)
    before = site.scheduler.commands_run
    site.heal()
    assert (len(site.scheduler.reasons()), site.scheduler.commands_run - before) == (1000, 1)


def test_the_outages_that_an_earlier_release_told_of_still_count(site):
    del site.hosts["head1"].files[RECORDS]
    when = events.timestamp(site.clock.time() - 86400)
    site.hosts["head1"].healing.events += [
        events.Event(when, "node1", event, "gpu.ecc", events.HEALER, "")
        for event in ("drained", "resumed") * 2
    ]
    for faults in ({"mount-lost"}, set()):
        site.hosts["node1"].faults = faults
        site.clock.advance(INTERVAL + 20)
    assert site.run("status")["repeat_offenders"] == ["node1"]


def test_the_events_of_a_release_are_read_and_added_to(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "compat/0.2.0/head1" / events.FILE, tmp_path)
    old = events.read(str(tmp_path))
    events.append(str(tmp_path), [replace(old[0], incident="one")])
    assert len(old) == 4
    assert events.read(str(tmp_path)) == [*old, replace(old[0], incident="one")]


def test_the_events_stay_within_their_size_and_outlast_a_cut_line(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MAX_BYTES", 2000)
    event = events.Event(events.timestamp(), "n1", "failed", "gpu.ecc", events.HEALER, "")
    for number in range(40):
        events.append(str(tmp_path), [replace(event, message=str(number))])
    with open(tmp_path / events.FILE, "a") as file:
        file.write('{"time": "20')
    events.append(str(tmp_path), [event])
    assert (tmp_path / events.FILE).stat().st_size <= 2000
    assert [event.message for event in events.read(str(tmp_path))[-2:]] == ["39", ""]


def test_validate_drains_only_nodes_that_a_check_singles_out():
    results = [
        Result("gpu.ecc", "fail", ("a", "login"), "Bad memory."),
        Result("gpu.ecc", "warn", ("b",), ""),
        Result("gpu.count", "fail", ("a", "b", "c"), "The file says 9."),
        Result("net.mtu.path", "fail", ("c",), "A split.", pinned=False),
    ]
    failures, warnings = culprits(results, {"a", "b", "c"})
    assert [(failure.id, failure.hosts) for failure in failures] == [("gpu.ecc", ("a",))]
    assert [warning.message.split()[0] for warning in warnings] == ["gpu.count", "net.mtu.path"]


def test_what_a_peer_found_is_retested_beside_nodes_that_are_in_service(site, monkeypatch):
    site.hosts["node1"].faults.add("slow-writes")
    assert validate_and_drain(site) == ["node1"]
    asked = []
    real = healing.quick_results
    monkeypatch.setattr(healing, "quick_results", lambda *own: asked.extend(own[1]) or real(*own))
    site.run("node resume", "node1", code=1)
    assert set(asked) == {"head1", *NODES}


def test_a_node_that_slurm_saw_reboot_by_itself_is_out_until_it_has_passed(site):
    site.hosts["node1"].reboot()
    site.clock.advance(60)
    assert site.scheduler.reasons() == {"node1": "Node unexpectedly rebooted"}
    site.clock.advance(INTERVAL)
    assert site.scheduler.reasons() == {}
