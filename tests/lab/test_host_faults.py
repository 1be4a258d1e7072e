"""The faults that are done to a whole lab host, and the simulated B200 board."""

import pytest

from tests.lab.harness import Lab
from tests.support import checks, finding, hpcdeploy, needs_root

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: outages
os: debian-13
connection: lab
ssh: {network: mgmt}
networks:
  mgmt: {subnet: 10.77.0.0/24}
  ib: {subnet: 10.78.0.0/24, kind: infiniband}
nodes:
  b200:
    hosts: gpu1
    addresses: {mgmt: 10.77.0.1, ib: 10.78.0.1}
    gpus: {model: b200, count: 8}
"""
_GREETS = "timeout 3 bash -c 'head -c 3 < /dev/tcp/10.77.0.1/22' 2>/dev/null || true"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("outages"), FILE) as lab:
        yield lab


def fault(lab, kind, *flags):
    hpcdeploy("lab", "fault", lab.file, kind, "gpu1", *flags)


def test_a_b200_board_has_four_ports_that_lead_to_its_nvswitches(lab):
    marked = lab.sh("gpu1", "cd /sys/class/infiniband; grep -l SMDL=SW_MNG */device/vpd")
    assert len(marked.split()) == 4
    assert lab.sh("gpu1", "ls /sys/class/net").split() == ["eth0", "eth1", "lo"]
    lab.apply()
    assert lab.sh("gpu1", "ibstat | grep -c 'State: Active'") == "12"
    healthy = lab.json("validate", "--only", "gpu", code=None)
    assert (checks(healthy, "fail"), checks(healthy, "warn")) == ({}, {})


def test_the_ports_of_the_nvswitches_do_not_stand_in_for_a_dead_rail(lab):
    assert checks(lab.json("validate", "--only", "net.rdma"), "fail") == {}
    fault(lab, "rail-down")
    document = lab.json("validate", "--only", "net.rdma", code=1)
    fault(lab, "rail-down", "--clear")
    assert "mlx5_7" in finding(document, "net.rdma")["message"]


def test_a_slow_gpu_shows_only_under_load(lab):
    def found():
        document = lab.json("validate", "--only", "gpu.compute", code=None)
        return [(one["status"], "GPU 7" in one["message"]) for one in document["checks"]]

    assert ("pass", False) in found()
    fault(lab, "gpu-slow")
    assert ("fail", True) in found()
    fault(lab, "gpu-slow", "--clear")


def test_a_frozen_host_answers_nothing_until_it_is_cleared(lab):
    fault(lab, "host-frozen")
    assert lab.sh("switch", _GREETS) == ""
    fault(lab, "host-frozen", "--clear")
    assert lab.sh("gpu1", "hostname") == "gpu1"


def test_a_dead_host_stays_off_and_comes_back_with_its_disk_and_an_empty_kernel_log(lab):
    lab.sh("gpu1", "echo kept > /root/mark")
    fault(lab, "gpu-xid")
    assert "Xid" in lab.sh("gpu1", "dmesg")
    fault(lab, "host-frozen")
    fault(lab, "host-dead")
    lab.up()
    assert lab.sh("switch", _GREETS) == ""
    fault(lab, "host-dead", "--clear")
    assert lab.sh("gpu1", "cat /root/mark") == "kept"
    assert "Xid" not in lab.sh("gpu1", "dmesg")


def test_a_wiped_host_comes_back_bare_with_another_key_and_its_gpus(lab):
    key = lab.sh("gpu1", "touch /root/mark; cat /etc/ssh/ssh_host_ed25519_key.pub")
    fault(lab, "wiped")
    assert lab.sh("gpu1", "test ! -e /root/mark; cat /etc/ssh/ssh_host_ed25519_key.pub") != key
    assert lab.sh("gpu1", "nvidia-smi -L | wc -l") == "8"
