"""Who gets in where, and how access ends, on real sshd and Slurm. The tests run in order."""

import json
import re
import shlex
import time

import pytest

from tests.lab.harness import Lab
from tests.lab.test_site import DIRECTORY, LDAP
from tests.support import changes, checks, needs_root, problem, run

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: logins
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  files: {hosts: store, roles: [storage], addresses: {cluster: 10.77.0.2}}
  compute: {hosts: "node[1-4]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 1GiB}
storage:
  home: {kind: nfs, server: store, path: /home}
users:
  ada: {uid: 2001, ssh_keys: KEY}
  boss: {uid: 2002, sudo: true, ssh_keys: KEY}
  eve: {uid: 2003, ssh_keys: KEY}
  sam: {uid: 2004, sudo: true, ssh_keys: KEY}
scheduler: {accounting: true}
monitoring: {scrapers: 10.77.0.2}
# more
"""
SSH = "ssh -F none -i /root/key -o BatchMode=yes -o StrictHostKeyChecking=no -o LogLevel=error"
MUNGE_KEY = "sha256sum < /etc/munge/munge.key"
# It submits its successor, and then requeues itself.
RESTLESS = """\
#!/bin/sh
echo "$SLURM_JOB_ID" >> runs
until [ -e go ]; do sleep 0.5; done
sbatch restless.sh
scontrol requeue "$SLURM_JOB_ID"
sleep 60
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logins")
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    text = FILE.replace("KEY", json.dumps((folder / "key.pub").read_text().strip()))
    with Lab(folder, text) as lab:
        lab.sh("head1", "umask 077; cat > /root/key", input=(folder / "key").read_text())
        yield lab


def edit(lab, pattern, new):
    text, count = re.subn(pattern, new, lab.file.read_text())
    assert count
    lab.file.write_text(text)


def as_user(lab, user, script, **options):
    return lab.sh("head1", f"runuser -l {user} -c {shlex.quote(script)}", **options)


def logs_in(lab, user, host):
    return lab.sh("head1", f"{SSH} {user}@{host} id -un", code=None).endswith(user)


def open_login(lab, user, host, *options):
    """Gives a function that says whether the login is still open."""
    mark = f"sleep {time.time_ns() % 10**9}"
    lab.sh("head1", f"systemd-run -q {SSH} {' '.join(options)} {user}@{host} {mark}")
    lab.wait_until(host, f"pgrep -u {user} -xf '{mark}' >/dev/null")
    return lambda: bool(lab.sh(host, f"pgrep -xf '{mark}'", code=None))


def start_restless(lab, user):
    as_user(lab, user, "cat > restless.sh; sbatch -w node1 restless.sh", input=RESTLESS)
    lab.wait_until("head1", f"test -s /home/{user}/runs")


def assert_nothing_new_starts(lab, user):
    states = f"squeue -h -u {user} -o '%T %Q'"
    assert lab.sh("head1", states).startswith("RUNNING")
    lab.sh("head1", f"touch /home/{user}/go")
    # Slurm lets a requeued job wait for two minutes.
    hurry = f"squeue -h -u {user} -t PD -o %A | xargs -rI@ scontrol update JobId=@ StartTime=now"
    lab.wait_until("head1", f"{hurry}; [ $({states} | grep -cx 'PENDING 0') = 2 ]")
    assert len(lab.sh("head1", f"cat /home/{user}/runs").split()) == 1
    lab.sh("head1", f"scancel -u {user}")


def test_a_database_server_that_was_there_first_is_taken_only_with_adopt(lab):
    lab.install("head1", "mariadb-server")
    assert lab.sh("head1", "ss -Hltn sport = :3306")
    assert "database server" in problem(lab.apply("--yes", code=2), "adopt")["message"]
    assert "scheduler.job" in checks(lab.json("apply", "--adopt", "scheduler"), "pass")
    assert lab.sh("head1", "ss -Hltn sport = :3306") == ""
    lab.assert_in_step()


def test_by_default_a_node_needs_a_job_and_a_file_server_an_admin(lab):
    hosts = ("head1", "node1", "store")
    assert [logs_in(lab, "ada", host) for host in hosts] == [True, False, False]
    assert [logs_in(lab, "boss", host) for host in hosts] == [True, True, True]
    with lab.job("-w", "node[1-2]"):
        assert lab.as_ada("ssh -o BatchMode=yes node1 ssh -o BatchMode=yes node2 id -un") == "ada"
        assert (logs_in(lab, "ada", "node3"), logs_in(lab, "eve", "node1")) == (False, False)
        second = lab.as_ada("sbatch --parsable -w node1 --wrap 'sleep 600'")
        lab.wait_until("node1", f"pgrep -f '^slurmstepd: .{second}.batch' >/dev/null")
        assert logs_in(lab, "ada", "node1")
        lab.sh("head1", f"scancel {second}")


def test_the_exporters_answer_only_those_named(lab):
    connect = "import socket; socket.create_connection(('10.77.0.11', 9100), 3); print('yes')"
    script = f"python3 -c {shlex.quote(connect)} 2>/dev/null"
    assert [lab.sh(host, script, code=None) for host in ("store", "head1")] == ["yes", ""]


def test_sudo_is_taken_and_its_logins_end_though_another_users_keys_hang(lab):
    is_open = open_login(lab, "sam", "node2", "-tt")
    edit(lab, "2004, sudo: true", "2004")
    keys = "/home/eve/.ssh/authorized_keys"
    with lab.broken(
        "head1", f"mv {keys} {keys}.was; mkfifo -m 666 {keys}", f"mv {keys}.was {keys}"
    ):
        failed = changes(lab.apply("--yes", code=1), status="failed")
    assert list(failed) == ["command:key for the jobs of eve"]
    lab.sh("node2", "sudo -l -U sam /bin/sh", code=1)
    assert (is_open(), logs_in(lab, "sam", "node2")) == (False, False)


def test_nothing_new_starts_once_a_user_has_expired(lab):
    start_restless(lab, "sam")
    open_login(lab, "sam", "head1")
    edit(lab, "uid: 2004", f"uid: 2004, expires: {time.strftime('%F', time.gmtime())}")
    lab.apply()
    assert_nothing_new_starts(lab, "sam")
    lab.wait_until("head1", "! pgrep -u sam >/dev/null")
    assert not logs_in(lab, "sam", "head1")


def test_a_removed_users_logins_end_on_every_host_and_only_the_running_job_goes_on(lab):
    start_restless(lab, "boss")
    logins = [open_login(lab, "boss", host) for host in ("head1", "store", "node2")]
    logins.append(open_login(lab, "boss", "node1", "-tt"))
    rank = open_login(lab, "boss", "node1")
    edit(lab, "  boss: .*\n", "")
    lab.apply("--yes")
    assert ([is_open() for is_open in logins], rank()) == ([False] * 4, True)
    assert_nothing_new_starts(lab, "boss")


def test_a_retired_node_loses_its_users_and_the_munge_key(lab):
    edit(lab, r"node\[1-4\]", "node[1-3]")
    edit(
        lab,
        "\nstorage:",
        "\n  old: {hosts: node4, roles: [], addresses: {cluster: 10.77.0.14}}\\g<0>",
    )
    lab.apply("--yes")
    assert not logs_in(lab, "ada", "node4")
    assert lab.sh("node4", "ls /etc/ssh/hpcdeploy-keys") == ""
    assert lab.sh("node4", MUNGE_KEY, code=None) != lab.sh("head1", MUNGE_KEY)


def test_a_node_that_is_only_deleted_is_retired_too(lab):
    key = lab.sh("head1", MUNGE_KEY)
    edit(lab, "  old: .*\n", "")
    edit(lab, r"node\[1-3\]", "node[1-2]")
    assert changes(lab.apply("--yes"), status="done")["command:retire"] == ["node3"]
    lab.assert_in_step()
    with lab.edited(("node[1-2]", "node[1-3]")):
        assert lab.sh("node3", MUNGE_KEY, code=None) != key == lab.sh("head1", MUNGE_KEY)
        assert lab.sh("node3", "pgrep 'slurmd|munged'; ls /etc/ssh/hpcdeploy-keys", code=None) == ""
    assert not logs_in(lab, "ada", "10.77.0.13")


def test_the_key_changes_under_a_job_when_a_deleted_node_cannot_be_reached(lab):
    key = lab.sh("head1", MUNGE_KEY)
    lab.sh("node2", "systemctl poweroff --no-block", code=None)
    edit(lab, r"node\[1-2\]", "node1")
    with lab.job("-w", "node1") as job:
        assert "changes the munge key" in problem(lab.apply(code=2), "confirm")["message"]
        lab.apply("--yes")
        lab.finish(job)
    assert key != lab.sh("head1", MUNGE_KEY) == lab.sh("node1", MUNGE_KEY)
    lab.assert_in_step()


def test_the_directorys_users_log_in_by_role_get_private_homes_and_go_with_it(lab):
    with lab.edited(("# more", "extras: {a: {packages: [slapd, openssl]}}")):
        lab.up()
    lab.install("head1", "slapd", "openssl")
    (lab.file.parent / "ca.pem").write_text(lab.sh("head1", LDAP))
    hosts = ("head1", "store", "node1")
    for host in hosts:
        public = lab.file.with_name("key.pub").read_text()
        lab.sh(host, "cat > /etc/ssh/hpcdeploy-keys/lin", input=public)
    with lab.edited(("# more", DIRECTORY)):
        lab.apply()
        lab.assert_in_step()
        assert [logs_in(lab, "lin", host) for host in hosts] == [True, False, False]
        assert lab.sh("head1", "stat -c '%U %a' /home/lin") == "lin 700"
        # The lab squashes no root, so only the journal shows that the server made the home.
        assert "Finished" in lab.sh("store", "journalctl -u hpcdeploy-homes.service")
        assert lab.sh("head1", "rm -r /home/lin; su - lin -c 'stat -c %a .'").endswith("700")
    lab.apply("--yes")
    assert not logs_in(lab, "lin", "head1")


def test_deleting_the_last_users_takes_their_access(lab):
    edit(lab, r"(?m)^  \w+: \{uid.*\n", "")
    lab.apply("--yes")
    assert not logs_in(lab, "ada", "head1")
    lab.assert_in_step()
