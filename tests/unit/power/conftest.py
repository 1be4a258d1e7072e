import pytest

from tests.fake.power import give_bmcs

CLUSTER = """\
version: 1
name: test
os: debian-13
networks:
  cluster: {subnet: 192.0.2.0/24}
nodes:
  head:
    hosts: head1
    roles: [controller]
    addresses: {cluster: 192.0.2.1}
    bmc: {address: 192.0.2.199, user: admin, password_file: /root/bmc}
  login:
    hosts: login1
    roles: [login]
    addresses: {cluster: 192.0.2.2}
    bmc: {address: 192.0.2.198, user: admin, password_file: /root/bmc}
  gpu:
    hosts: node[1-6]
    addresses: {cluster: 192.0.2.10 + n}
    cpus: 2
    gpus: {model: l40s, count: 2}
    bmc: {address: 192.0.2.200 + n, user: admin, password_file: /root/bmc}
users:
  ada: {uid: 2001}
scheduler: {health_check: 1m}
healing: {max_out: 1, reboot: true, load_test: off}
"""
PASSWORD = "tr0ub4dor-and-3"


@pytest.fixture
def site(fake, monkeypatch):
    site = give_bmcs(fake(CLUSTER), monkeypatch)
    site.hosts["head1"].write("/root/bmc", f"{PASSWORD}\n", 0o600)
    site.deployed().clock.advance(90)
    return site


def switched(site):
    return [(host, what[6:]) for host, what in site.log if what.startswith("power ")]


def said(site, event):
    return [one.message for one in site.hosts["head1"].healing.events if one.event == event]
