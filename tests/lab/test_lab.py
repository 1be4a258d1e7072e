"""The lab itself, and what needs a lab of its own."""

import os
import signal
from pathlib import Path

import pytest

from hpcdeploy.lab import cgroups
from hpcdeploy.spec import loader
from hpcdeploy.spec.lab import lab_folder
from tests.lab.harness import Lab
from tests.support import changes, checks, hpcdeploy, needs_root, problem, run

pytestmark = [needs_root, pytest.mark.slow]

PAIR = """\
version: 1
name: pair
os: debian-12
connection: lab
manage: [network]
ssh: {network: a}
networks:
  a: {subnet: 10.78.0.0/24, mtu: 9000}
  b: {subnet: "fd00:78::/64", mtu: 4000}
nodes:
  pair: {hosts: "n[1-2]", addresses: {a: 10.78.0.0 + n, b: "fd00:78:: + n"}}
"""


def folder_of(lab):
    return lab_folder(loader.load(lab.file, lab=True)[0])


def machine():
    """What a lab must leave as it found it."""
    mounts = Path("/proc/self/mounts").read_text()
    return (
        mounts,
        run("ip", "-brief", "address").stdout,
        run("ip", "route").stdout,
        run("ip", "netns").stdout,
    )


def network_namespaces():
    return set(run("lsns", "--type", "net", "--noheadings", "--output", "NS").stdout.split())


@pytest.mark.parametrize("crash", [None, "switch", "host-n1"])
def test_down_leaves_nothing_even_after_a_crash(tmp_path, crash):
    before, namespaces = machine(), network_namespaces()
    with Lab(tmp_path, PAIR) as lab:
        folder = folder_of(lab)
        processes = cgroups.processes(folder.name)
        assert len(processes) > 10
        assert machine() == before
        if crash:
            os.kill(cgroups.first_process(folder.name, crash), signal.SIGKILL)
            lab.file.write_text("no longer: [a cluster file")
    assert machine() == before
    assert network_namespaces() <= namespaces
    assert not folder.exists()
    assert not list(Path("/sys/fs/cgroup").glob(f"**/hpcdeploy-{folder.name}"))
    alive = run("ps", "-o", "stat=", "-p", ",".join(map(str, processes)), code=None).stdout.split()
    assert all(state.startswith("Z") for state in alive)


def test_exec_passes_input_output_and_status_and_up_brings_a_crashed_lab_back(tmp_path):
    with Lab(tmp_path, PAIR) as lab:
        script = 'cat; echo "$1" >&2; id -u > /root/kept; exit 7'
        done = hpcdeploy(
            "lab",
            "exec",
            lab.file,
            "n2",
            "--",
            "sh",
            "-c",
            script,
            "sh",
            "--json a",
            input="in",
            code=7,
        )
        assert (done.stdout, done.stderr) == ("in", "--json a\n")
        assert (
            "Did you mean" in hpcdeploy("lab", "exec", lab.file, "n22", "--", "true", code=2).stderr
        )

        os.kill(cgroups.first_process(folder_of(lab).name, "switch"), signal.SIGKILL)
        assert "lab up" in problem(lab.json("plan", code=1), "unreachable")["remedy"]
        lab.up()
        assert lab.sh("n2", "cat /root/kept") == "0"


def test_a_second_network_with_ipv6_is_tuned_and_checked(tmp_path):
    with Lab(tmp_path, PAIR) as lab:
        paths = [
            check["measured"]
            for check in lab.json("apply")["checks"]
            if check["id"] == "net.mtu.path"
        ]
        assert paths == [9000, 4000]
        lab.sh("switch", "ip link set n2-b mtu 1500")
        assert checks(lab.json("validate", code=1), "fail") == {"net.mtu.path": ["n1", "n2"]}


def test_a_file_for_real_hosts_is_rehearsed_with_lab(tmp_path):
    text = (
        "version: 1\nname: site\nos: rocky-9\nssh: {host: 127.0.0.1, port: 1}\n"
        "nodes: {a: {hosts: 'w-[1-2]'}}\n"
    )
    with Lab(tmp_path, text) as lab:
        assert checks(lab.json("validate", "--lab"), "pass")["host.reachable"] == ["w-1", "w-2"]
        assert "1 received" in lab.sh("w-1", "ping -c1 w-2")
        assert lab.sh("w-1", "ls /sys/class/net").split() == ["eth0", "lo"]


def test_an_mtu_that_cuts_ssh_is_undone_and_never_made_to_last(tmp_path):
    with Lab(tmp_path, PAIR) as lab:
        # The admin's side has jumbo frames too, and the port between them does not.
        lab.sh("switch", "ip link set br-a mtu 9000; ip link set n2 mtu 1500")
        document = lab.json("apply", "--no-validate", code=1)
        assert changes(document, status="failed") == {"command:links": ["n2"]}
        done = changes(document, status="done")
        assert done["command:links"] == done["command:links at boot"] == ["n1"]
        lab.wait_until("n2", "ip link show eth0 | grep -q 'mtu 1500'")
        lab.sh("n2", "test ! -e /usr/local/sbin/hpcdeploy-links")
        assert "mtu 9000" in lab.sh("n1", "ip link show eth0")
