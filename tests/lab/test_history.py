"""What the controller keeps: the history, and the munge key."""

import base64
import json
import os

import pytest

from tests.support import changes, checks, hpcdeploy, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

HOSTS = ["head1", "node1", "node2", "node3"]


def test_rollback_undoes_a_failed_change_without_the_files_of_that_time(small):
    """Report 14 on deploying, in the pitfalls reference."""
    shipped = small.file.with_name("note.txt")
    shipped.write_text("good\n")
    with small.edited(("scheduler:\n", "scheduler:\n  files: [note.txt]\n")):
        good, text = small.apply()["entry"], small.file.read_text()
    shipped.unlink()
    with small.edited(
        ("scheduler:\n", "scheduler:\n  settings: {SchedulerType: sched/absent}\n"),
        ("users:\n", "users:\n  kim: {uid: 2007}\n"),
    ):
        small.apply("--yes", code=1)
        assert "the user kim" in problem(small.json("rollback", code=2), "confirm")["message"]
        document = small.json("rollback", "--yes")
    assert document["restores"] == good
    assert changes(document, action="remove") == {
        "user:kim": HOSTS,
        "command:key for the jobs of kim": ["head1"],
    }
    assert "head1,node[1-3]: the home of kim stays" in document["not_undone"]
    assert {"no-checks", "file-ahead"} == {found["code"] for found in document["problems"]}
    assert (
        small.as_ada("srun cat /etc/slurm/note.txt")
        == small.sh("head1", "cat /etc/slurm/note.txt")
        == "good"
    )

    entries = small.json("history")["entries"][-3:]
    assert [(e["id"] - good, e["command"], e["status"]) for e in entries] == [
        (0, "apply", "done"),
        (1, "apply", "failed"),
        (2, "rollback", "done"),
    ]
    assert hpcdeploy("history", small.file, "--show", good).stdout == text
    small.sh("head1", "su ada -c 'ls /var/lib/hpcdeploy/small/history'", code=2)
    small.apply("--yes")


def test_a_fresh_clone_with_no_cache_changes_nothing(small, tmp_path):
    small.apply()
    before = small.json("history")["entries"]
    os.rename(small.file.with_name(".hpcdeploy"), tmp_path / "taken-away")
    with small.edited(("users:", "# Another admin's remark.\nusers:")):
        document = small.apply(env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "empty")})
    assert (document["changes"], document["entry"], small.json("history")["entries"]) == (
        [],
        None,
        before,
    )


def test_a_new_munge_key_reaches_every_host_and_nothing_on_this_machine(small, tmp_path):
    """Report 13 on deploying, in the pitfalls reference."""

    def key():
        (found,) = {small.sh(host, "base64 -w0 /etc/munge/munge.key") for host in HOSTS}
        return base64.b64decode(found)

    def written(*folders):
        return [
            path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()
        ]

    old, credential = key(), small.sh("node2", "munge -n")
    own = os.environ | dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
    with small.job("-w", "node1") as job, small.started("rotate-key", "-v", env=own) as started:
        started.until("secret:")
        # While it runs, since it clears up after itself.
        started.process.send_signal(19)
        seen = written(tmp_path)
        started.process.send_signal(18)
        document = started.end()
        small.finish(job)
    assert seen
    assert checks(document, "pass")["scheduler.munge"] == HOSTS
    assert key() != old
    assert len(set(key())) > 200
    assert "Invalid credential" in small.sh("node1", "unmunge 2>&1 || true", input=credential)

    small.sh("node1", "head -c 64 /dev/urandom > /etc/munge/munge.key")
    done = hpcdeploy("apply", small.file, "--no-validate", "--json", env=own)
    assert changes(json.loads(done.stdout)) == {
        "secret:/etc/munge/munge.key": ["node1"],
        "service:munge": ["node1"],
    }
    assert "Success" in small.sh("node1", "unmunge", input=small.sh("node2", "munge -n"))
    hpcdeploy("render", small.file, "-o", tmp_path / "out")
    said = (
        started.said + json.dumps(document) + done.stdout + done.stderr,
        small.sh("head1", "find /var/lib/hpcdeploy/small/history -type f | xargs zcat -f"),
    )
    forms = [
        form for secret in (old, key()) for form in (secret[:30], base64.b64encode(secret[:30]))
    ]
    for content in (*seen, *written(tmp_path, small.file.parent), *map(str.encode, said)):
        assert not any(form in content for form in forms)


def test_without_the_controller_another_host_holds_the_lock_and_no_job_is_risked(small):
    small.sh("node2", "rm /etc/security/limits.d/90-hpcdeploy.conf")
    small.sh("node3", "ip link set eth0 mtu 1500")
    with small.broken("head1", "systemctl stop ssh", "systemctl start ssh"):
        document = small.apply("--yes", code=1)
    assert "so node1 keeps other runs out" in problem(document, "no-history")["message"]
    assert changes(document, status="done")["file:/etc/security/limits.d/90-hpcdeploy.conf"] == [
        "node2"
    ]
    assert changes(document, status="blocked")["command:links"] == ["node3"]
    small.apply("--yes")
    small.assert_in_step()


def test_the_lock_of_a_holder_that_falls_silent_frees_itself(small):
    small.sh("node2", "rm /etc/security/limits.d/90-hpcdeploy.conf")
    with small.started("apply", "--yes", "--no-validate") as first:
        first.until("Applying")
        # As when a laptop is closed: the connection stays, and nothing more comes.
        first.process.send_signal(19)
        assert problem(small.apply(code=1), "locked")
        small.wait_until("head1", "flock -n /run/hpcdeploy-small.lock true")
        assert (
            f"process {first.process.pid}," in problem(small.apply(), "lock-recovered")["message"]
        )
        entries = small.json("history")["entries"]
        first.process.send_signal(18)
        assert first.end(1)["problems"][-1]["code"] in ("lock-lost", "history")
    assert small.json("history")["entries"] == entries


def test_a_cluster_that_is_not_managed_gets_no_lock_and_no_history(small):
    small.sh("head1", "touch /tmp/before")
    with small.edited(
        ("name: small", "name: small\nmanage: []"), ("max_time: 30m", "max_time: 45m")
    ):
        assert small.apply("--yes")["changes"] == []
    assert (
        small.sh("head1", "find /run/hpcdeploy* /var/lib/hpcdeploy /etc -newer /tmp/before") == ""
    )
