"""NFS with root squashed, on a server and one client. The tests run in order."""

import pytest

from tests.lab.harness import Lab
from tests.support import changes, checks, needs_root

pytestmark = [needs_root, pytest.mark.vm]

# The server has /users itself. It has /project under another name, so the client writes there.
FILE = """\
version: 1
name: squashed
os: debian-12
connection: lab
manage: [base, storage, users, environments]
networks:
  mgmt: {subnet: 10.77.0.0/24}
nodes:
  store: {hosts: store1, roles: [storage], addresses: {mgmt: 10.77.0.1}}
  compute: {hosts: node1, addresses: {mgmt: 10.77.0.11}}
storage:
  home: {kind: nfs, server: store1, path: /users, nodes: node1}
  closed: {kind: nfs, server: store1, export: /srv/closed, path: /users/closed, nodes: node1}
  project: {kind: nfs, server: store1, export: /srv/project, path: /project, nodes: node1}
software: {prefix: /users/apps}
users:
  ada: {uid: 2001, home: /users/ada}
environments:
  tools: {packages: [bzip2], cuda: none}
extras:
  site: {nodes: node1, files: {/users/etc/token: token, /project/readme: token}}
"""
# What a client and its server had before root was squashed.
OPEN = [
    ("path: /users,", "path: /users, no_root_squash: all, options: [suid, dev],"),
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squashed")
    (folder / "token").write_text("secret\n")
    (folder / "token").chmod(0o600)
    with Lab(folder, FILE, "--vm") as lab:
        lab.sh("store1", "install -d -m 750 /srv/closed")
        lab.applied = lab.apply(timeout=3600)
        yield lab


def as_ada(lab, script):
    return lab.sh("node1", "su - ada", input=f"set -e; {script}").splitlines()[-1]


def flags(lab):
    return set(lab.sh("node1", "findmnt -no VFS-OPTIONS /users").split(","))


def test_the_server_makes_homes_and_installs_an_environment_that_the_client_uses(lab):
    made = changes(lab.applied, status="done")
    assert made["command:install tools"] == made["command:home of ada"] == ["store1"]
    script = "module load tools; echo hello | bzip2 > word.bz2; echo $(bzcat word.bz2; which bzip2)"
    assert as_ada(lab, script).startswith("hello /users/apps/envs/tools/")
    assert lab.sh("store1", "stat -c %u /users/ada/word.bz2") == "2001"
    lab.assert_in_step()


def test_root_on_a_client_cannot_write_or_read_as_root(lab):
    assert "denied" in lab.sh("node1", "touch /users/apps/bin/planted 2>&1", code=1)
    assert "denied" in lab.sh("node1", "cat /users/etc/token 2>&1", code=1)
    assert flags(lab) >= {"nosuid", "nodev"}


def test_a_client_writes_where_the_server_does_not_mount_its_export(lab):
    assert changes(lab.applied, status="done")["file:/project/readme"] == ["node1"]
    assert lab.sh("store1", "stat -c %U /srv/project/readme") == "root"


def test_the_checks_pass_though_root_cannot_enter_a_share(lab):
    document = lab.json("validate", "--only", "storage", "--only", "env", "--strict")
    assert {"storage.mounted", "storage.writable"} <= set(checks(document, "pass"))


def test_a_mount_in_use_gets_the_safe_options_and_its_job_goes_on(lab):
    with lab.edited(*OPEN):
        lab.sh("node1", "sed -i '/ \\/users /s/nosuid,nodev/suid,dev/' /etc/fstab")
        lab.apply("--yes")
    lab.sh("node1", "sed -i 's/,suid,dev//' /etc/fstab; mount -o remount,bind,suid,dev none /users")
    lab.sh("node1", "touch /users/apps/planted; rm /users/apps/planted")
    assert "nosuid" not in flags(lab)
    job = "exec >> /users/ada/log; while echo alive; do sleep 1; done"
    lab.sh("node1", f"systemd-run --unit job --uid ada sh -c '{job}'")

    applied = lab.apply()
    assert {(c["action"], c["cost"]) for c in applied["changes"]} == {("update", "live")}
    assert flags(lab) >= {"nosuid", "nodev"}
    assert "denied" in lab.sh("node1", "touch /users/apps/planted 2>&1", code=1)
    lines = lab.sh("store1", "wc -l < /users/ada/log")
    lab.wait_until("store1", f"[ $(wc -l < /users/ada/log) -gt {lines} ]")
    lab.assert_in_step()
