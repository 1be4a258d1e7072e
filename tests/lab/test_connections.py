"""SSH connections that are kept open between commands."""

import pytest

from tests.lab.harness import Lab
from tests.support import needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: kept
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes: {compute: {hosts: "node[1-2]", addresses: {cluster: 10.77.0.10 + n}}}
"""


def test_a_second_command_needs_no_login_and_a_dead_connection_runs_nothing_twice(tmp_path):
    def connections():
        document = lab.json("run", "echo $SSH_CONNECTION; echo ran >> /root/runs", code=None)
        return document, str(document["outputs"])

    with Lab(tmp_path, FILE) as lab:
        first = connections()[1]
        assert connections()[1] == first
        with lab.broken("switch", "ip link set node2 down", "ip link set node2 up"):
            assert "node2" in problem(connections()[0], "unreachable")["message"]
        assert connections()[0]["ok"]
        assert [lab.sh(host, "wc -l < /root/runs") for host in ("node1", "node2")] == ["4", "3"]


def test_the_lock_uses_a_kept_connection_unless_that_has_died(tmp_path):
    def logins():
        return int(lab.sh("node1", "journalctl -t sshd -t sshd-session | grep -c Accepted"))

    with Lab(tmp_path, FILE) as lab:
        lab.apply()
        lab.apply()
        before = logins()
        lab.apply()
        assert logins() == before
        # The connection then stays open, and says nothing.
        lab.sh("node1", "kill -STOP $(pgrep -f '^sshd[-a-z]*: root')")
        assert lab.apply()["problems"] == []
        assert logins() > before
