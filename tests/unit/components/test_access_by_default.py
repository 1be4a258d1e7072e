"""What a file that says nothing of access gives each host."""

import pytest

from hpcdeploy.components import desired_state

FILE = """\
os: rocky-9
networks: {mgmt: {subnet: 192.0.2.0/24}}
nodes:
  head: {hosts: head1, roles: [controller], addresses: {mgmt: 192.0.2.1}}
  login: {hosts: login1, roles: [login], addresses: {mgmt: 192.0.2.2}}
  store: {hosts: store1, roles: [], addresses: {mgmt: 192.0.2.3}}
  spare: {hosts: spare1, roles: [], addresses: {mgmt: 192.0.2.4}}
  gpu: {hosts: gpu1, addresses: {mgmt: 192.0.2.5}}
storage: {home: {kind: nfs, server: store1, path: /home, export: /srv/home}}
users: {ada: {uid: 2001}}
directory: {servers: "ldaps://ldap.example.org", base: "dc=example"}
monitoring: {server: head1, scrapers: 192.0.2.250}
scheduler: {}
"""


def having(cluster, resource_id):
    parts = desired_state(cluster, {}, cluster.hosts.values())
    return {part.host: r for part in parts for r in part.resources if r.id == resource_id}


@pytest.mark.parametrize(
    ("resource_id", "hosts"),
    [
        ("command:logins only into jobs", ["gpu1"]),
        ("command:SELinux lets sshd reach jobs", ["gpu1"]),
        ("command:logins only for admins", ["head1", "store1"]),
        ("user:ada", ["gpu1", "head1", "login1", "store1"]),
        ("service:sssd", ["gpu1", "head1", "login1", "store1"]),
        ("folder:/srv/home/.hpcdeploy-new-homes", ["store1"]),
    ],
)
def test_logins_follow_the_roles(load, resource_id, hosts):
    assert sorted(having(load(FILE), resource_id)) == hosts


def test_a_controller_stays_open_where_no_host_is_for_logins(load):
    cluster = load(FILE.replace("roles: [login]", "roles: [compute]"))
    assert list(having(cluster, "command:logins only for admins")) == ["store1"]


def test_exporters_answer_the_scrapers_and_the_server_alone(load):
    drop_in = "file:/etc/systemd/system/prometheus-node-exporter.service.d/hpcdeploy.conf"
    text = having(load(FILE), drop_in)["gpu1"].content.decode()
    assert "IPAddressDeny=any\nIPAddressAllow=localhost 192.0.2.250 192.0.2.1\n" in text
