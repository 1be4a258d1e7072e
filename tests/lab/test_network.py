"""Real faults in the lab's switch.

Each must be pinned on the right hosts. The hosts are bare: no `apply` is needed.
"""

import contextlib

import pytest

from tests.lab.harness import Lab
from tests.support import checks, finding, hpcdeploy_json, needs_root

pytestmark = [needs_root, pytest.mark.slow]

NODES = [f"node{number}" for number in range(1, 7)]
FILE = """\
version: 1
name: wires
os: debian-12
connection: lab
ssh: {network: four}
networks:
  four: {subnet: 10.77.0.0/24, mtu: 9000}
  six: {subnet: "fd77::/64", mtu: 4200}
nodes:
  all6: {hosts: "node[1-6]", addresses: {four: 10.77.0.10 + n, six: "fd77::10 + n"}}
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("wires"), FILE) as lab:
        lab.sh(
            "switch",
            "; ".join(
                f"ip -n {n} link set eth0 mtu 9000; ip -n {n} link set eth1 mtu 4200" for n in NODES
            ),
        )
        yield lab


@contextlib.contextmanager
def ports_at(lab, size, *ports, right=9000):
    def script(mtu):
        return "; ".join(f"ip link set {port} mtu {mtu}" for port in ports)

    with lab.broken("switch", script(size), script(right)):
        yield


def test_a_healthy_network_passes_strictly_over_ipv4_and_ipv6(lab):
    document = lab.json("validate", "--only", "net", "--strict")
    paths = {
        check["measured"]: check["hosts"]
        for check in document["checks"]
        if check["id"] == "net.mtu.path"
    }
    assert paths == {9000: NODES, 4200: NODES}


@pytest.mark.parametrize(
    ("size", "ports"), [(1500, ["node2"]), (1500, ["node3", "node4"]), (8996, ["node6"])]
)
def test_switch_ports_that_are_too_small(lab, size, ports):
    with ports_at(lab, size, *ports):
        document = lab.json("validate", "--only", "net", code=1)
    assert checks(document, "fail") == {"net.mtu.path": ports}
    found = finding(document, "net.mtu.path")
    assert (found["measured"], found["remedy"]) == (
        size,
        "The hosts are set correctly; check their switch ports.",
    )


def test_a_port_on_the_ipv6_network(lab):
    with ports_at(lab, 4199, "node5-six", right=4200):
        found = finding(lab.json("validate", "--only", "net", code=1), "net.mtu.path")
    assert (found["hosts"], found["message"]) == (
        ["node5"],
        "4200-byte frames are lost on six, 4199 pass.",
    )


def test_a_host_at_1500_is_found_whether_or_not_the_file_gives_the_mtu(lab):
    with lab.broken("node3", "ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000"):
        declared = lab.json("validate", "--only", "net", code=1)
        with lab.edited((", mtu: 9000", "")):
            undeclared = lab.json("validate", "--only", "net", code=1)
    for document in (declared, undeclared):
        assert checks(document, "fail") == {"net.mtu.link": ["node3"], "net.mtu.path": ["node3"]}
        assert "own MTU is 1500" in finding(document, "net.mtu.path")["remedy"]


def test_a_dead_host_is_the_only_one_blamed(lab):
    with lab.broken("switch", "ip link set node4 down", "ip link set node4 up"):
        document = lab.json("validate", "--only", "net", code=1)
    assert checks(document, "fail") == {"host.reachable": ["node4"]}
    assert checks(document, "pass")["net.mtu.path"] == [node for node in NODES if node != "node4"]
    lab.wait_until("node4", "ping -c1 -W1 10.77.0.254 >/dev/null")


def test_a_bad_link_between_two_switches_is_reported_as_that_split(lab):
    second = (
        "ip link add far up type bridge; "
        "ip link add uplink mtu 1500 type veth peer name downlink mtu 1500\n"
        "ip link set uplink master br-four up; ip link set downlink master far up\n"
        "ip link set node2 master far; ip link set node5 master far"
    )
    undo = (
        "ip link set node2 master br-four; ip link set node5 master br-four; ip link del far; "
        "ip link del uplink"
    )
    with lab.broken("switch", second, undo):
        found = finding(lab.json("validate", "--only", "net", code=1), "net.mtu.path")
    assert (found["hosts"], found["pinned"]) == (["node2", "node5"], False)
    assert "only between node[2,5] and node[1,3-4,6]" in found["message"]


def test_a_slowed_port_is_found_and_its_evidence_is_judged_again_without_the_hosts(lab, tmp_path):
    saved, slow = (
        tmp_path / "evidence.json",
        "tc qdisc add dev node2 root tbf rate 100mbit burst 64kb latency 50ms",
    )
    with lab.edited((', six: "fd77::10 + n"', "")):
        with lab.broken("switch", slow, "tc qdisc del dev node2 root"):
            live = lab.json(
                "validate", "--only", "net", "--level", "full", "--save-evidence", saved, code=1
            )
        # Elsewhere, so that it has no lab to reach.
        (tmp_path / "lab.yaml").write_text(lab.file.read_text())
    assert checks(live, "fail") == {"net.bandwidth": ["node2"]}
    assert 0 < finding(live, "net.bandwidth")["measured"] < 0.02
    assert (
        hpcdeploy_json("validate", tmp_path / "lab.yaml", "--from-evidence", saved, code=1)[
            "checks"
        ]
        == live["checks"]
    )
