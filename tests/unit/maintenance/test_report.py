import json
import os
import re
import time
from types import SimpleNamespace

import pytest

import hpcdeploy
from hpcdeploy.agent.healing import metrics
from hpcdeploy.agent.health.events import Event, epoch, timestamp
from hpcdeploy.agent.schedulers.slurm_listing import MARK
from hpcdeploy.agent.schedulers.slurm_runs import JobRun, ReadRuns
from hpcdeploy.agent.schedulers.slurm_usage import ReadUsage, Usage
from hpcdeploy.cli import app
from hpcdeploy.operations import report
from tests.fake.site import CLUSTER

HOUR = 3600
JUNE = epoch("2020-06-01T00:00:00Z")
MONTH = ("--since", "2020-06-01", "--until", "2020-07-01")
WITH_GPUS = CLUSTER.replace("cpus: 2,", "cpus: 8, gpus: {model: h100-sxm, count: 8},") + (
    "  accounting: true\n  accounts: {lab: {gpu_hours: 9000}, vision: {parent: lab}}\n"
)


@pytest.fixture
def site(fake):
    """Its history begins in May, and Slurm's accounting has `site.runs`."""
    site = fake(WITH_GPUS)
    site.runs = []
    head = site.hosts["head1"]
    head.answers[ReadRuns] = lambda question: site.runs
    head.answers[ReadUsage] = lambda question: [
        Usage("vision", 1, (question.until - question.since) / HOUR, 0, None, 0)
    ]
    return site


def begin_history(site):
    entry = {"format": 1, "id": 1, "by": "", "command": "apply", "status": "done"}
    text = json.dumps(entry | {"time": "2020-05-01T00:00:00Z"})
    site.hosts["head1"].write("/var/lib/hpcdeploy/test/history/000001.json", text)


def run(job, state, start, end, gpus, nodes, waited=0):
    times = (JUNE + hours * HOUR for hours in (start - waited, start, end))
    return JobRun(job, "vision", state, *times, gpus, nodes)


def event(hours, host, what, check=None, incident=None):
    return Event(timestamp(JUNE + hours * HOUR), host, what, check, "", "<b>", None, incident)


def plant_a_month(site):
    begin_history(site)
    site.runs = [
        run("1", "COMPLETED", -10, 100, 16, "node[1-2]"),
        run("2", "FAILED", 150, 199.875, 16, "node[1-2]", waited=2),
        run("3", "COMPLETED", 290, 305, 4, "node3", waited=1),
        run("4", "FAILED", 600, 610, 8, "node1", waited=6),
    ]
    site.hosts["head1"].healing.events[:] = [
        # 2 of its hours are in June, and no job is left on the node.
        event(-5, "node3", "drained", "gpu.count"),
        event(2, "node3", "resumed", "gpu.count"),
        # It ends job 2. An admin's hold on top of it is no maintenance.
        event(200, "node2", "failed", "gpu.ecc"),
        event(200, "node2", "drained", "gpu.ecc"),
        event(201, "node2", "drained"),
        event(224, "node2", "resumed", "gpu.ecc"),
        # One incident. Job 3 goes on for 5 of its 10 hours.
        *(event(300, f"node{n}", "drained", "storage.mounted") for n in (1, 2, 3)),
        *(event(310, f"node{n}", "resumed", "storage.mounted", "nfs") for n in (1, 2, 3)),
        event(400, "node1", "drained"),
        event(406, "node1", "resumed"),
        # The brake keeps it in service.
        event(500, "node1", "failed", "gpu.throttle"),
        event(500, "node1", "held", "gpu.throttle"),
        event(503, "node1", "passed", "gpu.throttle"),
        event(716, "node3", "drained", "gpu.xid"),
        event(730, "node3", "resumed", "gpu.xid"),
    ]


def test_a_month_of_planted_faults_gives_the_known_totals(site):
    plant_a_month(site)
    found = site.run("report", *MONTH)
    used = 100 * 16 + 798 + 15 * 4 + 10 * 8
    lost = 8 * (2 + 24 + 3 * 10 + 4) - 5 * 4
    assert found["gpu_hours"] == {
        "capacity": 24 * 720,
        "used": used,
        "lost": lost,
        "idle": 24 * 720 - used - lost,
        "maintenance": 6 * 8,
        "wasted": 798,
    }
    assert found["availability"] == pytest.approx(1 - 66 / (3 * 720), abs=1e-6)
    assert found["goodput"] == pytest.approx(1 - 798 / used, abs=1e-6)
    assert [(i["check"], len(i["hosts"]), i["jobs"], i["to"]) for i in found["incidents"]] == [
        ("gpu.count", 1, [], "2020-06-01T02:00:00Z"),
        ("gpu.ecc", 1, ["2"], "2020-06-10T08:00:00Z"),
        ("storage.mounted", 3, ["3"], "2020-06-13T22:00:00Z"),
        ("gpu.throttle", 1, [], "2020-06-21T23:00:00Z"),
        ("gpu.xid", 1, [], None),
    ]
    assert list(found["waiting"].values()) == [3, 2 * HOUR, 6 * HOUR]
    assert list(found["time_to_notice"].values()) == [1, 450, 450]
    assert list(found["time_to_repair"].values()) == [4, 8.5 * HOUR, 24 * HOUR]
    assert [(a["name"], a["gpu_hours"], a["budget"]) for a in found["accounts"]] == [
        ("lab", used, 9000),
        ("vision", used, None),
    ]
    assert [account["budget_used"] for account in found["accounts"]] == [720 / 9000, None]
    assert (len(found["steps"]), sum(step["lost"] for step in found["steps"])) == (30, lost)


@pytest.mark.parametrize(
    ("check", "state", "nodes", "is_blamed"),
    [
        ("gpu.ecc", "FAILED", "node1", True),
        ("gpu.throttle", "FAILED", "node1", False),
        ("host.silent", "FAILED", "node1", False),
        ("host.silent", "FAILED", "node[1-2]", True),
        ("host.silent", "NODE_FAIL", "node1", True),
    ],
)
def test_an_earlier_failure_is_put_down_only_to_a_fault_that_could_cause_it(
    site, check, state, nodes, is_blamed
):
    begin_history(site)
    site.runs = [run("1", state, 1, 1.9, 8, nodes)]
    site.hosts["head1"].healing.events[:] = [event(2, "node1", "drained", check)]
    found = site.run("report", *MONTH)
    assert found["incidents"][0]["jobs"] == (["1"] if is_blamed else [])
    assert found["goodput"] == (0 if is_blamed else 1)


def test_the_screen_fits_and_the_page_keeps_text_as_text(site, tmp_path, capsys):
    plant_a_month(site)
    page = tmp_path / "june.html"
    assert app.run(["report", str(site.file), *MONTH, "--html", str(page)]) == 0
    screen = capsys.readouterr().out
    assert max(map(len, screen.splitlines())) <= 80
    assert "96.94%" in screen
    assert "gpu.ecc on node2: 24 h, hit job 2" in screen
    assert "96.94%" in page.read_text()
    assert ("<b>" in page.read_text(), "&lt;b&gt;" in page.read_text()) == (False, True)


def test_time_with_no_records_is_not_counted_as_available(site):
    begin_history(site)
    found = hpcdeploy.report(hpcdeploy.load(site.file), since="2020-01-01", until="2020-05-02")
    assert (found.gpu_hours.capacity, found.goodput) == (24 * 24, None)
    assert found.problems[-1].code == "short-period"
    site.run("report", "--since", "2020-01-01", "--until", "2020-02-01", code=2)
    for command in ("report", "usage"):
        site.run(command, "--since", "2020-07-01", "--until", "2020-06-01", code=2)


def test_the_events_that_healing_writes_give_the_outage(fake, monkeypatch):
    site = fake(CLUSTER).deployed()
    begin_history(site)
    site.hosts["head1"].answers[ReadRuns] = lambda question: []
    monkeypatch.setattr(report, "time", site.clock)
    site.hosts["node2"].faults.add("mount-lost")
    site.clock.advance(HOUR)
    site.hosts["node2"].faults.clear()
    site.clock.advance(HOUR / 4)
    (incident,) = site.run("report", "--since", "2020-06-01")["incidents"]
    assert (incident["hosts"], incident["check"]) == (["node2"], "storage.mounted")
    assert incident["repair_seconds"] == pytest.approx(HOUR, abs=site.interval + 30)


def test_sacct_is_asked_for_the_period_and_only_what_ran_is_read(tmp_path, monkeypatch):
    rows = """\
7|vision|CANCELLED by 2001|10|20|30|cpu=8,gres/gpu=4,node=2|node[1-2]|
8|vision|CANCELLED by 2001|10|30|30||None assigned|
9|vision|PENDING|10|Unknown|Unknown||None assigned|
10_1|vision|RUNNING|10|20|Unknown|cpu=1|node3|
"""
    (tmp_path / "rows").write_text(rows.replace("|", MARK))
    script = f'#!/bin/sh\ncd {tmp_path}\necho "$@" > asked\ncat rows\n'
    (tmp_path / "sacct").write_text(script)
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    ended, running = ReadRuns(0, JUNE).answer()
    assert ended == JobRun("7", "vision", "CANCELLED", 10, 20, 30, 4, "node[1-2]")
    assert running.end >= JUNE
    (tmp_path / "rows").write_text("")
    ReadUsage(0, "user", JUNE).answer()
    until = re.search(r"--endtime=(\S+)", (tmp_path / "asked").read_text())[1]
    assert time.mktime(time.strptime(until, "%Y-%m-%dT%H:%M:%S")) == JUNE


def test_failed_jobs_are_counted_for_the_alert():
    host = SimpleNamespace(run=lambda command: "7\n8_1\n8_2\n")
    assert metrics.failed_jobs(host) == "hpcdeploy_jobs_failed{} 3\n"
