"""What `restore` decides about Slurm's queue, and what it does before it changes anything."""

import io
import os
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import pytest

from hpcdeploy.agent import archive
from hpcdeploy.agent.probe.slurm_steps import JobStep, ReadSteps
from hpcdeploy.agent.schedulers import slurm_settling
from hpcdeploy.remote import transport
from hpcdeploy.schedulers.slurm.restoring import next_id
from hpcdeploy.state import backup_file
from tests.fake.host import FakeHost
from tests.support import problem

OWN = "/var/lib/hpcdeploy/test"
NOW = "2030-06-01T12:00:00"


def packed(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as opened:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.uid, member.gid = len(content), os.getuid(), os.getgid()
            opened.addfile(member, io.BytesIO(content))
    stream.seek(0)
    return stream


@pytest.fixture
def wiped(fake, tmp_path, monkeypatch):
    """A cluster whose controller was reinstalled after a backup. Nothing can be put there."""
    site = fake().deployed()
    head = site.hosts["head1"]
    queue = slurm_settling.HEADER.pack(b"", 38, 0, 18)
    files = {
        archive.MANIFEST: backup_file.manifest(site.cluster).encode(),
        "own/id": head.files[f"{OWN}/id"].content,
        "own/secrets/munge.key": head.files[f"{OWN}/secrets/munge.key"].content,
        "scheduler/job_state": queue,
    }
    site.archive = tmp_path / "backup.tar.gz"
    site.archive.write_bytes(packed(files).read())
    site.hosts["head1"] = FakeHost(site, site.cluster.hosts["head1"])
    site.steps = {}
    for name, host in site.hosts.items():
        host.answers[ReadSteps] = lambda _, name=name: site.steps.get(name, [])
    monkeypatch.setattr(transport.current, "stream", None, raising=False)
    return site


def test_it_says_what_would_be_lost_and_asks(wiped):
    # Simulated hosts answer at the time 0.
    new = -time.time() - 60
    wiped.steps = {
        "node1": [JobStep(16, 60, True), JobStep(16, new, True), JobStep(18, new, False)],
        "node2": [JobStep(19, new, True)],
    }
    wiped.hosts["node3"].reachable = False
    asked = problem(wiped.run("restore", str(wiped.archive), code=2), "confirm")["message"]
    assert "loses the jobs submitted since" in asked
    assert "loses the drains that were made since" in asked
    assert "first waits for job 19 on node2," in asked
    assert "may end jobs on node3" in asked
    assert "afresh" not in asked
    waited = wiped.run("restore", str(wiped.archive), "--yes", "--wait", "1m", code=1)
    assert problem(waited, "jobs-running")["remedy"].startswith("Nothing was changed")
    assert (wiped.log, wiped.hosts["head1"].files) == ([], {})


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (("os: debian-12", "os: debian-13"), "slurm-upgrade"),
        (("os: debian-12", "os: debian-12\narch: aarch64"), "wrong-arch"),
        (("users:", "monitoring: {server: head1, webhook_file: /root/u}\nusers:"), "no-secret"),
    ],
)
def test_what_would_be_refused_is_refused_before_any_change(wiped, edit, code):
    wiped.edit(edit)
    assert problem(wiped.run("restore", str(wiped.archive), "--yes", code=2), code)
    assert (wiped.log, wiped.hosts["head1"].files) == ([], {})


def test_the_next_id_lies_beyond_a_full_queue_and_within_slurms_range():
    assert next_id(18, 0, 600, {}) == 10_618
    assert next_id(18, 90_000, 600, {"maxjobcount": "50"}) == 90_051
    assert next_id(67_040_000, 0, 0, {}) == 6_672


@pytest.mark.parametrize(
    ("job", "done"),
    [
        (("17", "17", "PENDING", "Resources", "2030-06-01T11:00:00", ""), "uhold 17"),
        (("17", "17_[2-9%2]", "PENDING", "Dependency", "N/A", ""), "uhold 17_[2-9]"),
        (("17", "17", "PENDING", "BeginTime", "2030-06-02T00:00:00", ""), None),
        (("17", "17", "PENDING", "JobHeldAdmin", "N/A", ""), None),
        (("16", "16", "RUNNING", "None", "N/A", "node1"), None),
        (("15", "12_3", "RUNNING", "None", "N/A", "node[1-2]"), "requeuehold 12_3"),
        (("15", "15", "RUNNING", "None", "N/A", "node[2-3]"), "update JobId=15 Requeue=0"),
    ],
)
def test_a_job_that_may_have_run_does_not_start_again(job, done):
    commands = [" ".join(c[1:]) for c, _ in slurm_settling.remedies([job], NOW, {16}, {"node3"})]
    assert [c for c in commands if "AdminComment" not in c] == ([done] if done else [])


def test_no_partition_is_open_while_the_queue_is_settled():
    conf = "PartitionName=a Nodes=n state=UP\nPartitionName=b State=DRAIN # kept\n"
    closed = "PartitionName=a Nodes=n State=DOWN\nPartitionName=b State=DOWN\n"
    assert slurm_settling.closed(conf) == closed


def test_a_step_is_busy_only_while_it_has_tasks(tmp_path):
    program = shutil.copy(shutil.which("bash"), tmp_path / "slurmstepd")
    scripts = {"7.batch": "cat; true", "8.batch": "read", "9.extern": "cat; true"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "executable": program}
    steps = [
        subprocess.Popen(
            [f"slurmstepd: [{900000000 + int(name[0])}{name[1:]}]", "-c", script], **pipes
        )
        for name, script in scripts.items()
    ]
    for step in steps[::2]:
        os.write(step.stdin.fileno(), b"x")
        step.stdout.read(1)
    found = {step.job % 10: step for step in ReadSteps(uid=os.getuid()).answer() if step.job > 9e8}
    of_others = [step for step in ReadSteps(uid=os.getuid() + 1).answer() if step.job > 9e8]
    for step in steps:
        step.communicate()
    assert {job: step.has_tasks for job, step in found.items()} == {7: True, 8: False, 9: False}
    assert all(0 <= step.age_seconds < 3600 for step in found.values())
    assert of_others == []


def test_what_the_controller_has_stays_and_what_it_lacks_comes_back(tmp_path):
    def path(name):
        return str(tmp_path / name)

    live = {
        "own/secrets/munge.key": "rotated",
        "own/history/000003.json": "later",
        "state/node_state": "drained since",
        "state/job_state": "damaged",
        "mail": "changed since",
    }
    for name, text in live.items():
        Path(path(name)).parent.mkdir(parents=True, exist_ok=True)
        Path(path(name)).write_text(text)
    names = ["own/secrets/munge.key", "own/history/000001.json", "own/id"]
    names += ["scheduler/node_state", "scheduler/job_state"]
    names += [f"{archive.FILES}{path(name)}" for name in ("mail", "hook", "unnamed")]
    orders = archive.Orders(
        own=path("own"),
        aside=path("aside"),
        files=[path("mail"), path("hook")],
        written={},
        scheduler=path("state"),
        staying=["node_state"],
        database=False,
        stop="true",
        marker="unsettled",
    )
    archive.unpack(packed(dict.fromkeys(names, b"saved")), orders)
    files = filter(Path.is_file, tmp_path.rglob("*"))
    back = dict.fromkeys(["own/history/000001.json", "own/id", "state/job_state", "hook"], "saved")
    assert {str(file.relative_to(tmp_path)): file.read_text() for file in files} == (
        live | back | {"aside/job_state": "damaged", "state/unsettled": ""}
    )


def test_a_dump_that_stalls_is_ended_with_all_its_processes(tmp_path):
    os.mkfifo(tmp_path / "held")
    held = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK)
    with (tmp_path / "dump").open("wb") as file, pytest.raises(SystemExit, match="not answered"):
        archive.dump_into(file, f"exec 3> {tmp_path}/held; sleep 600 | cat", stall_seconds=0.3)
    # It returns once nobody has the other end.
    os.set_blocking(held, True)
    assert os.read(held, 1) == b""
    os.close(held)


def test_a_restore_is_in_the_history_though_it_fails_before_it_applies_the_file(wiped, monkeypatch):
    def break_off(*arguments, source):
        raise transport.Unreachable("Broken pipe")

    monkeypatch.setattr(transport.current, "stream", break_off)
    wiped.run("restore", str(wiped.archive), "--yes", code=1)
    (entry,) = wiped.run("history")["entries"]
    assert (entry["command"], entry["hosts"], entry["status"]) == ("restore", "head1", "failed")
