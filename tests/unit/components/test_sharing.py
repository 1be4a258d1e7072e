"""Hosts that are alike share their plays, or a run would grow with the number of hosts."""

from hpcdeploy.components import desired_state
from hpcdeploy.playbooks.tree import whole_tree

SITE = """\
os: debian-12
networks: {cluster: {subnet: 10.0.0.0/16, mtu: 9000}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.0.0.1}}
  gpu: {hosts: "gpu[1-COUNT]", addresses: {cluster: 10.0.1.0 + n}, gpus: {model: l4, count: 8}}
storage: {home: {kind: nfs, server: head1, path: /home}}
users: {ada: {uid: 2001, sudo: true}}
scheduler: {health_check: 5m, node_access: jobs, accounting: true}
monitoring: {server: head1}
"""


def test_more_hosts_bring_no_more_roles(load):
    def roles(count):
        cluster = load(SITE.replace("COUNT", count))
        return sorted(whole_tree(cluster, desired_state(cluster, {}, cluster.hosts.values())).roles)

    assert roles("9") == roles("3")
