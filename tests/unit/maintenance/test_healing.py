"""What nodes report, and what the controller makes of it."""

import time
from dataclasses import replace

import pytest

from hpcdeploy.agent.health import disks, events, healer, node, policy, reports
from hpcdeploy.agent.health.events import Event
from hpcdeploy.agent.health.reports import (
    FAILS,
    PASSES,
    REBOOT,
    STILL_FAILS,
    ExtraField,
    NodeReport,
)
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.schedulers.slurm import read_nodes
from hpcdeploy.components import desired_state
from hpcdeploy.maintenance.culprits import drain_culprits
from hpcdeploy.maintenance.drains import Drains
from hpcdeploy.spec.models.scheduler import Healing
from tests.standins import nvlinks, smi_program, smi_xml, write_programs
from tests.support import run

RULES = healer.Rules("/nonexistent", max_out=1, reboot=False)
OURS = policy.reason("gpu.ecc", "Bad memory.")
FAULT = NodeReport(FAILS, "gpu.ecc", "Bad memory.")
HELD = FAULT._replace(kind=reports.HELD)
STILL = FAULT._replace(kind=STILL_FAILS)


def one(state, reason="none"):
    return read_nodes(f"n|p|{state}|1|1||{reason}")["n"]


def past(*kinds, days=0):
    when = events.timestamp(time.time() - days * 86400)
    return [Event(when, "n1", kind, "gpu.ecc", events.HEALER, "") for kind in kinds]


def decided(nodes, reported, history=(), rules=RULES):
    return list(healer.decide(rules, nodes, reported, history, time.time()))


def told(decision):
    return [event for event, _, _ in decision.events]


def test_the_same_fault_on_all_nodes_drains_one_and_holds_the_rest():
    nodes = {f"n{number}": one("mixed") for number in range(1, 7)}
    first, *rest = decided(nodes, dict.fromkeys(nodes, FAULT))
    assert (first.host, first.drain, told(first)) == ("n1", OURS, ["failed", "drained"])
    assert [(d.drain, told(d), d.report) for d in rest] == [(None, ["failed", "held"], HELD)] * 5


def test_a_held_fault_is_recorded_once_and_drained_when_there_is_room():
    nodes = {"n1": one("idle"), "n2": one("drained", OURS)}
    assert decided(nodes, {"n1": HELD}) == []
    nodes["n2"] = one("drained", "an admin has taken it over")
    assert list(map(told, decided(nodes, {"n1": HELD}))) == [["drained"]]


@pytest.mark.parametrize(("given", "nodes", "most"), [("10%", 6, 1), ("10%", 69, 6), ("4", 6, 4)])
def test_the_brake_allows_a_share_and_at_least_one(given, nodes, most):
    assert Healing(max_out=given).most_nodes(nodes) == most


@pytest.mark.parametrize("state", ["down", "drained", "draining"])
@pytest.mark.parametrize("report", [FAULT, STILL, NodeReport(PASSES)])
@pytest.mark.parametrize("reason", ["fan", policy.APPLY, policy.offender_reason("3 faults")])
def test_a_reason_that_is_not_a_failed_checks_is_never_touched(state, report, reason):
    assert (
        decided({"n1": one(state, reason)}, {"n1": report}, rules=replace(RULES, reboot=True)) == []
    )


def test_validate_drains_no_node_that_an_admin_has_set_down(fake):
    site = fake().deployed()
    site.scheduler.nodes["node1"].down = True
    site.scheduler.nodes["node1"].reason = "fan"
    faults = dict.fromkeys(["node1", "node2"], policy.Fault("gpu.ecc", "Bad memory."))
    drain_culprits(Drains(site.cluster, "head1"), faults)
    assert site.scheduler.reasons() == {"node1": "fan", "node2": OURS}


@pytest.mark.parametrize(
    ("state", "reason", "resumed"),
    [
        ("drained", OURS, True),
        ("drained", "hpcdeploy: gpu.ecc: As the first release wrote it.", True),
        ("down", policy.CRASHED, True),
        ("draining", OURS, False),
        ("drained*", OURS, False),
        ("drained", policy.reason("nccl.allreduce.node", "No node can test it alone."), False),
    ],
)
def test_a_node_that_passes_returns_once_it_is_empty(state, reason, resumed):
    decisions = decided({"n1": one(state, reason)}, {"n1": NodeReport(PASSES)})
    assert any(decision.resume for decision in decisions) is resumed


@pytest.mark.parametrize(("days", "offender"), [(6, True), (8, False)])
def test_the_third_fault_in_a_week_keeps_a_node_out(days, offender):
    history = past("drained", "resumed", days=days) + past("drained", "resumed")
    (decision,) = decided({"n1": one("idle")}, {"n1": FAULT}, history)
    assert policy.is_offender(one("drained", decision.drain)) is offender


def test_a_reboot_is_tried_once_and_only_where_it_is_allowed_and_may_help():
    nodes = {"n1": one("drained", OURS)}
    allowed = replace(RULES, reboot=True)
    (decision,) = decided(nodes, {"n1": STILL}, past("drained"), allowed)
    assert (decision.report.kind, told(decision)) == (REBOOT, ["rebooted"])
    assert not decided(nodes, {"n1": STILL}, past("drained"))
    assert not decided(nodes, {"n1": STILL}, past("drained", "rebooted"), allowed)
    assert not decided(nodes, {"n1": STILL._replace(check="host.disk")}, past("drained"), allowed)
    assert not decided(nodes, {"n1": STILL}, [], replace(allowed, never_rebooted=("n1",)))


def test_a_fault_just_after_a_boot_is_not_reported():
    failure = Result("storage.mounted", "fail", (), "/home is missing.")
    assert node.report_of(one("idle"), failure, booting=True) == NodeReport()
    assert node.report_of(one("idle"), failure, booting=False).kind == FAILS


def test_time_alone_does_not_cure_an_xid():
    drained = one("drained", policy.reason("gpu.xid", "Xid 79."))
    assert node.xid_seconds(drained, NodeReport(), 30) > 365 * 86400
    assert node.xid_seconds(one("idle"), NodeReport(STILL_FAILS, "gpu.xid"), 30) == 60


@pytest.mark.parametrize("foreign", ["", '{"rack": 4}'])
@pytest.mark.parametrize("report", [NodeReport(), NodeReport(PASSES), FAULT])
def test_a_report_leaves_what_the_site_keeps_in_the_field(foreign, report, tmp_path):
    write_programs(tmp_path, scontrol='printf "n1|%s" "${3#Extra=}"')
    script = reports.writing("n1", ExtraField(foreign, report)).script
    listed = run("/bin/sh", "-c", script, env={"PATH": str(tmp_path)}).stdout
    assert reports.read(listed) == {"n1": ExtraField(foreign, report)}


def test_the_events_stay_within_their_size_and_outlast_a_cut_line(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MAX_BYTES", 2000)
    for number in range(40):
        events.append(str(tmp_path), [replace(past("failed")[0], message=str(number))])
    with open(tmp_path / events.FILE, "a") as file:
        file.write('{"time": "20')
    events.append(str(tmp_path), past("resumed"))
    assert (tmp_path / events.FILE).stat().st_size <= 2000
    assert [event.message for event in events.read(str(tmp_path))[-2:]] == ["39", ""]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("0 1000 4096 5 9 /tmp", "fail"),
        ("900 1000 4096 0 9 /tmp", "fail"),
        ("900 1000 4096 0 0 /tmp", "pass"),
        ("5000000 1000000000 4096 5 9 /scratch", "pass"),
    ],
)
def test_a_disk_is_full_without_blocks_or_inodes(line, status):
    assert disks.disk(Output(0, line, "")).status == status


def installed(cluster, host, name, folder):
    parts = desired_state(cluster, {}, [cluster.hosts[host]])
    (file,) = [r for part in parts for r in part.resources if r.name == f"/etc/slurm/{name}"]
    (folder / name).write_bytes(file.content)
    return folder / name


NODE = """
os: debian-12
nodes: {g: {hosts: g1, roles: [controller, compute], gpus: {model: h100-sxm, count: 8}}}
checks: {gpu.driver: {skip: there is no CUDA here}}
"""


@pytest.mark.parametrize(("lanes", "code"), [(16, 0), (4, 1)])
def test_a_job_is_refused_by_a_bad_node_and_a_good_one_asks_slurm_nothing(
    load, tmp_path, lanes, code
):
    program = installed(
        load(f"{NODE}scheduler: {{health_check: 5m}}"), "g1", "health-check", tmp_path
    )
    log = tmp_path / "log"
    state = f"$([ -s {log} ] && grep -q Extra=hpc {log} && echo draining || echo mixed)"
    programs = {
        "nvidia-smi": smi_program(smi_xml(lanes=lanes), nvlinks(*[18] * 8)),
        "sinfo": f'echo asked >> {log}; case "$*" in *Extra*) echo "g1|(null)";; '
        f'*) echo "g1|p|{state}|1|1||none";; esac',
        "scontrol": f'echo "$3" >> {log}',
        "dmesg": "",
    }
    write_programs(tmp_path, **programs)
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURMD_NODENAME": "g1"}
    run("python3", "-IS", program, "before-job", env=variables, code=code)
    assert log.exists() is bool(code)
    assert not code or "fails gpu.pcie GPU 7: the link is x4, of x16." in log.read_text()


def test_the_sites_own_epilogs_still_run_and_their_failure_counts(load, tmp_path):
    folder = tmp_path / "my $hooks"
    write_programs(folder, a="echo one; exit 3", b="echo two")
    cluster = load(f"{NODE}scheduler: {{health_check: 5m, settings: {{epilog: '{folder}/*'}}}}")
    assert "epilog=" not in installed(cluster, "g1", "slurm.conf", tmp_path).read_text()
    hook = installed(cluster, "g1", "job-epilog", tmp_path)
    assert run("sh", "-e", hook, code=3).stdout == "two\none\n"
