"""Addresses and MTUs last through each of the four back ends, and through a unit on a host that has
none.
"""

import json

import pytest

from tests.lab import back_ends
from tests.lab.harness import Lab
from tests.support import changes, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

NUMBERS = {"netplan": 1, "manager": 2, "networkd": 3, "ifupdown": 4, "bare": 5}
HOSTS = sorted(NUMBERS)


def addresses(prefix):
    return json.dumps({host: f"{prefix}{number}" for host, number in NUMBERS.items()})


FILE = f"""\
version: 1
name: links
os: debian-12
connection: lab
manage: [network]
ssh: {{network: mgmt}}
networks:
  mgmt: {{subnet: 10.77.0.0/24, mtu: 9000}}
  rail: {{subnet: 10.78.0.0/24, mtu: 4200, interface: rail0}}
nodes:
  five: {{hosts: [{", ".join(HOSTS)}], addresses: {{mgmt: {addresses("10.77.0.")}, rail: {addresses("10.78.0.")}}}}}
"""
STOCK = "extras: {a: {packages: [netplan.io, network-manager, ifupdown]}}"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("links"), FILE) as lab:
        with lab.edited(("manage: [network]", STOCK)):
            lab.up()
        for host in back_ends.SETUP:
            back_ends.set_up(lab, host, f"10.77.0.{NUMBERS[host]}/24")
        lab.applied = lab.apply()
        yield lab


def links(lab, host):
    listed = json.loads(lab.sh(host, "ip -4 -json address"))
    return {
        x["ifname"]: (x["mtu"], *(a["local"] for a in x["addr_info"]))
        for x in listed
        if x["ifname"] != "lo"
    }


def assert_links(lab, mtu=9000, rail="10.78.0."):
    for host, number in NUMBERS.items():
        lab.wait_until(
            host,
            f"ip address show rail0 | grep -q {rail} && ip link show eth0 | grep -q 'mtu {mtu}'",
        )
        assert links(lab, host) == {
            "eth0": (mtu, f"10.77.0.{number}"),
            "rail0": (4200, f"{rail}{number}"),
        }, host


def test_each_back_end_brings_the_links_back_after_a_restart(lab):
    said = {
        change["hosts"][0]: change["diff"]
        for change in lab.applied["changes"]
        if "boot" in change["resource"]
    }
    assert said.pop("bare") == "eth0, rail0: kept through a unit of its own"
    assert said == {
        h: f"eth0: kept through {name}\nrail0: kept through {name}"
        for h, name in back_ends.NAMES.items()
    }
    assert_links(lab)
    lab.assert_in_step()
    lab.restart(*HOSTS)
    assert_links(lab)
    lab.assert_in_step()
    assert [
        h for h in HOSTS if lab.sh(h, "ls /etc/systemd/system | grep hpcdeploy-links || true")
    ] == ["bare"]
    lab.json("validate", "--only", "net", "--strict")


def test_a_new_address_replaces_the_old_one_and_spares_one_of_the_sites(lab):
    lab.sh("bare", "ip address add 10.99.0.1/24 dev rail0")
    with lab.edited(('"10.78.0.', '"10.78.0.10'), ("mtu: 9000", "mtu: 8000")):
        lab.apply()
        lab.sh("bare", "ip address del 10.99.0.1/24 dev rail0")
        assert_links(lab, 8000, "10.78.0.10")
        lab.assert_in_step()
    lab.apply()
    assert (
        lab.sh("manager", "grep -rho '10.78.*' /etc/NetworkManager/system-connections")
        == "10.78.0.2/24"
    )


def test_an_address_that_is_on_another_interface_is_refused(lab):
    with lab.edited(("interface: rail0", "interface: eth0"), (", mtu: 4200", "")):
        lab.sh("bare", "mv /var/lib/hpcdeploy/links/links/addresses.json /tmp")
        refusal = problem(lab.apply("--limit", "bare", code=2), "conflict")
        lab.sh("bare", "mv /tmp/addresses.json /var/lib/hpcdeploy/links/links")
    assert refusal["message"] == "bare: 10.78.0.5/24 is on rail0, and not on eth0."


def test_what_is_no_longer_declared_is_gone_after_a_restart(lab):
    with lab.edited((", mtu: 9000", ""), (", mtu: 4200, interface: rail0", "")):
        assert changes(lab.apply("--yes"), action="remove") == {"command:links at boot": HOSTS}
    lab.restart(*HOSTS)
    for host, number in NUMBERS.items():
        assert links(lab, host) == {"eth0": (1500, f"10.77.0.{number}")}, host
