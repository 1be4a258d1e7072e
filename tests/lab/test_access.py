"""Hosts reached as a site reaches them: over plain ssh from the lab's switch, as a user with sudo."""

import json
import shutil
from pathlib import Path

import ClusterShell
import pytest

from tests.support import BIN, changes, checks, needs_root, problem, run

pytestmark = [needs_root, pytest.mark.slow]

HOSTS = ["head1", "node1", "node2", "node3"]
SCAN = "ssh-keyscan 10.77.0.1 10.77.0.11 10.77.0.12 10.77.0.13"
LIMITS = "/etc/security/limits.d/90-hpcdeploy.conf"


@pytest.fixture
def admin(small, tmp_path):
    """Runs hpcdeploy in a clone of its own, with the given `ssh`."""
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "my key")
    account = (
        "id admin || useradd -m -d /var/admin admin; su admin -c 'mkdir -p ~/.ssh; "
        "cat > ~/.ssh/authorized_keys'"
    )
    for host in HOSTS:
        sudo = "echo 'admin ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers.d/admin"
        small.sh(host, f"{account}; {sudo}", input=(tmp_path / "my key.pub").read_text())
    shutil.copytree(small.file.with_name("locks"), tmp_path / "locks")
    (tmp_path / "site.conf").write_text(f"UserKnownHostsFile {tmp_path}/known\n")

    def admin(ssh, arguments, code=0):
        top = f"ssh: {{user: admin, identity_file: my key, {ssh}}}\nmanage: [base, network]"
        (tmp_path / "ssh.yaml").write_text(small.file.read_text().replace("connection: lab", top))
        # The switch has the lab's network and no other, and its mounts are its own.
        script = (
            f"mount --bind {tmp_path}/site.conf /etc/ssh/ssh_config; "
            f"exec {BIN}/hpcdeploy {arguments}"
        )
        return json.loads(
            small.sh(
                "switch", f"unshare --mount sh -ec '{script} {tmp_path}/ssh.yaml --json'", code=code
            )
        )

    yield admin
    small.apply()


def test_a_jump_host_works_and_host_keys_are_checked(small, admin, tmp_path):
    with (tmp_path / "site.conf").open("a") as settings:
        settings.write(f'IdentityFile "{tmp_path}/my key"\n')
    jump = "jump: admin@10.77.0.1"
    assert (
        "known hosts"
        in problem(admin(jump, "apply --no-validate", code=1), "unreachable")["remedy"]
    )
    small.sh("switch", f"{SCAN} > {tmp_path}/known")
    small.sh("node2", f"rm {LIMITS}")
    assert list(changes(admin(jump, "apply --no-validate"), status="done").values()) == [["node2"]]
    small.assert_in_step()


def test_a_clustershell_gateway_reaches_the_hosts_that_this_machine_cannot(small, admin, tmp_path):
    gateway, packages = "gateway: head1", "/usr/lib/python3/dist-packages"
    small.sh("switch", f"{SCAN} > {tmp_path}/known")
    small.sh("head1", f"rm -rf {packages}/ClusterShell /var/admin/.ssh/known_hosts")
    found = problem(admin(gateway, "plan", code=1), "unreachable")
    assert found["message"].startswith("Cannot reach node[1-3]: its gateway head1 fails")
    assert found["remedy"].startswith("Install ClusterShell")

    archive = run(
        "sh", "-c", f"tar -cC {Path(ClusterShell.__file__).parents[1]} ClusterShell | base64"
    ).stdout
    small.sh("head1", f"base64 -d | tar -xC {packages}", input=archive)
    small.sh(
        "head1",
        "su admin -c 'umask 077; cat > ~/.ssh/id_ed25519'",
        input=(tmp_path / "my key").read_text(),
    )
    assert "known hosts" in problem(admin(gateway, "plan", code=1), "unreachable")["remedy"]
    small.sh("head1", f"su admin -c '{SCAN} > ~/.ssh/known_hosts'; touch /tmp/before")

    small.sh("node2", f"rm {LIMITS}")
    with small.broken(
        "switch", "ip route add prohibit 10.77.0.8/29", "ip route del prohibit 10.77.0.8/29"
    ):
        assert changes(admin(gateway, "plan")) == {f"file:{LIMITS}": ["node2"]}
        assert small.sh("head1", "find /tmp /var/admin -type f -newer /tmp/before") == ""
        assert checks(admin(gateway, "apply"), "pass")["net.mtu.path"] == HOSTS
    small.assert_in_step()
