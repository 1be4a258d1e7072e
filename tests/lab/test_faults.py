"""Runs that die. Each point is a change, the line of progress to wait for, and a seeded delay
before the blow.
"""

import contextlib
import random
import time

import pytest

from tests.support import needs_root, problem

pytestmark = [needs_root, pytest.mark.faults]

HOSTS = ["head1", "node1", "node2", "node3"]
EDITS = {
    "partition": ("max_time: 30m", "max_time: 45m"),
    "restart": ("scheduler:\n", "scheduler:\n  settings: {MaxJobCount: 5000}\n"),
    "memory": ("memory: 4GiB", "memory: 3GiB"),
    "mtu": ("mtu: 9000", "mtu: 8000"),
    "user": ("users:\n", "users:\n  eve: {uid: 2009}\n"),
}
# What the daemons themselves say: before a change, and after it.
LIVE = {
    "partition": ("sinfo -h -p short -o %l", "30:00", "45:00"),
    "restart": ("scontrol show config | awk '/^MaxJobCount/ { print $3 }'", "10000", "5000"),
    "memory": ("sinfo -h -p batch -o %m", "3891", "2918"),
}
POINTS = [
    ("partition", "Applying"),
    ("partition", "file:/etc/slurm/slurm.conf"),
    ("partition", "service:slurmctld"),
    ("restart", "file:/etc/slurm/slurm.conf"),
    ("restart", "service:slurmctld"),
    ("memory", "Draining"),
    ("memory", "file:/etc/slurm/slurm.conf"),
    ("memory", "service:slurmctld"),
    ("memory", "service:slurmd"),
    ("mtu", "head1: command:links"),
    ("mtu", "Draining node1"),
    ("mtu", "node1: command:links"),
    ("mtu", "Resumed node2"),
    ("user", "user:eve"),
    ("key", "secret:"),
    ("install", "command:links"),
    ("install", "block:/etc/chrony"),
    ("install", "package:lmod"),
    ("install", "secret:"),
    ("install", "user:slurm"),
]


@pytest.fixture(scope="module")
def changed(small):
    """The edits that are in the file.

    Each point makes its edit or takes it back, so nothing is applied twice.
    """
    original, made = small.file.read_text(), set()

    def toggle(change):
        made.symmetric_difference_update({change})
        text = original
        for name in made:
            text = text.replace(*EDITS[name])
        small.file.write_text(text)
        return made

    yield toggle, made
    small.file.write_text(original)
    small.apply("--yes")
    small.assert_in_step()


@contextlib.contextmanager
def under_way(lab, toggle, change, cue, seed):
    if change in EDITS:
        toggle(change)
    elif change == "install":
        lab.reinstall("node3")
    elif change == "key":
        lab.sh("head1", "head -c 1024 /dev/urandom > /var/lib/hpcdeploy/small/secrets/munge.key")
    # With the checks, so that there is always something left to cut short.
    with lab.started("apply", "--yes", "--verbose") as started:
        started.until(cue)
        # An install is struck while dpkg works.
        time.sleep(random.Random(seed).uniform(*((1, 4) if change == "install" else (0, 0.6))))
        yield started


def assert_the_next_apply_converges(lab, made):
    document = lab.json("apply", "--yes")
    assert {check["status"] for check in document["checks"]} == {"pass"}
    lab.assert_in_step()
    assert lab.node_states() == dict.fromkeys(HOSTS[1:], "idle")
    for name, (question, *answers) in LIVE.items():
        assert lab.sh("head1", question) == answers[name in made]
    conf = lab.sh("head1", "cat /etc/slurm/slurm.conf")
    for host in HOSTS:
        # munged makes its socket when it starts.
        lab.sh(
            host,
            'test /run/munge/munge.socket.2 -nt /etc/munge/munge.key; test -z "$(dpkg --audit)"',
        )
        assert host == "head1" or lab.sh(host, "cat /run/slurm/conf/slurm.conf") == conf
    return document


@pytest.mark.parametrize(("change", "cue"), POINTS)
def test_apply_is_killed(small, changed, change, cue):
    toggle, made = changed
    with under_way(small, toggle, change, cue, POINTS.index((change, cue))) as started:
        started.process.kill()
        assert started.process.wait() == -9
    assert small.json("history")["entries"][-1]["status"] == "unfinished" or cue == "Applying"
    document = assert_the_next_apply_converges(small, made)
    assert f"process {started.process.pid}," in problem(document, "lock-recovered")["message"]


# After the controller's change, node2 would have its own before the cable is out.
@pytest.mark.parametrize(("change", "cue"), [("restart", "Applying"), ("mtu", "Draining node2")])
def test_a_host_is_cut_off(small, changed, change, cue):
    toggle, made = changed
    cut = small.broken("switch", "ip link set node2 down", "ip link set node2 up")
    with under_way(small, toggle, change, cue, 0) as started, cut:
        assert started.end(1)["unreachable"] == ["node2"]
    assert_the_next_apply_converges(small, made)
