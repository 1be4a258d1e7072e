import base64
import json
import os
import syslog

import pytest

import hpcdeploy
from hpcdeploy.agent.probe import audit, lock
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.operations.history import describe
from tests.fake.site import CLUSTER, LockSession


@pytest.fixture
def site(fake):
    site = fake(CLUSTER).deployed()
    for host in site.hosts.values():
        host.outputs["uptime"] = Output(0, "up", "")
    return site


def trail(site):
    entries = site.run("history")["entries"]
    return [(e["command"], e["hosts"], e["summary"], e["status"]) for e in entries if not e["id"]]


def test_each_command_that_acts_has_an_entry_and_one_that_is_refused_has_none(site):
    site.hosts["node2"].outputs["uptime"] = Output(1, "", "")
    site.run("run", "uptime", "--limit", "node1")
    site.run("run", "uptime", "--limit", "compute", code=1)
    site.run("node drain", "node[1-2]", "--reason", "new cables")
    site.run("node resume", "node[1-2]", "--force")
    site.run("node reboot", "node3", code=2)
    site.run("node reboot", "node3", "--yes")
    assert trail(site) == [
        ("run", "node1", ["uptime"], "done"),
        ("run", "node[1-3]", ["uptime"], "failed"),
        ("node drain", "node[1-2]", ["new cables"], "done"),
        ("node resume", "node[1-2]", ["--force"], "done"),
        ("node reboot", "node3", [], "done"),
    ]
    assert site.apply()["entry"] is None
    site.edit(("max_time: 30m", "max_time: 45m"))
    assert site.apply()["entry"] == 2
    assert site.run("rollback", "--yes", "--no-validate")["restores"] == 1


def test_a_command_needs_neither_the_lock_nor_the_controller(site):
    site.hosts["head1"].lock_holder = "another admin"
    site.run("run", "uptime", "--limit", "node1")
    assert len(trail(site)) == 1
    site.hosts["head1"].reachable = False
    assert site.run("run", "uptime", "--limit", "node1")["problems"][-1]["code"] == "no-history"


def test_a_command_that_is_interrupted_stays_unfinished(site):
    def interrupt():
        raise KeyboardInterrupt

    site.clock.on_sleep = interrupt
    site.run("node reboot", "node3", "--yes", code=130)
    assert trail(site) == [("node reboot", "node3", [], "unfinished")]


def test_a_commands_text_shows_no_secret_and_stays_on_one_line(site):
    for line in ("HF_TOKEN=hunter2 uptime", "uptime --api-key hunter2", "uptime\n  7  forged"):
        site.run("run", line, "--limit", "node1")
    shown = "\n".join(map(describe, hpcdeploy.history(hpcdeploy.load(site.file)).entries))
    assert (len(shown.splitlines()), "hunter2" in shown) == (4, False)


def test_both_kinds_of_entry_go_to_syslog_as_one_line(site, tmp_path, monkeypatch):
    sent = []
    send = LockSession.send
    monkeypatch.setattr(LockSession, "send", lambda own, line: (sent.append(line), send(own, line)))
    site.edit(("max_time: 30m", "max_time: 45m"))
    site.apply()
    site.hosts["head1"].answers[audit.WriteEntry] = (written := []).append
    site.run("run", "uptime\nuptime", "--limit", "node1")

    logged = []
    monkeypatch.setattr(syslog, "syslog", lambda priority, line: logged.append(line))
    monkeypatch.setattr(os, "umask", lambda mask: 0)
    file = tmp_path / "entry.json"
    for order in (json.loads(line) for line in sent if line.startswith("{")):
        if not order["is_state"]:
            lock._store(**order | {"path": str(file)})
            assert file.read_bytes() == base64.b64decode(order["content"])
    for question in written:
        audit.WriteEntry(str(file), question.text).answer()
    assert not any("\n" in line for line in logged)
    assert [(e.get("id"), e["command"], e["status"]) for e in map(json.loads, logged)] == [
        (2, "apply", "unfinished"),
        (2, "apply", "done"),
        (None, "run", "unfinished"),
        (None, "run", "done"),
    ]


def test_a_real_host_keeps_the_entry_private(write, tmp_path):
    here = "connection: local\nbecome: false\nnodes: {here: {hosts: localhost}}\n"
    cluster = hpcdeploy.load(write(here + "software: {prefix: software}\n"))
    assert hpcdeploy.run(cluster, "true").problems == []
    (entry,) = hpcdeploy.history(cluster).entries
    assert (entry.command, entry.summary, entry.status) == ("run", ["true"], "done")
    (file,) = tmp_path.glob("software/.state/*/commands/*")
    assert file.stat().st_mode & 0o777 == 0o600
