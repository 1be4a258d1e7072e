import gzip
import json

import pytest

from hpcdeploy.base.problems import BadInput, Failure
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import history, snapshot
from hpcdeploy.deploy.history import Entry
from hpcdeploy.deploy.lock import locked
from hpcdeploy.deploy.rollback import earlier, target
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.envs import locks
from hpcdeploy.state.lock_hosts import lock_hosts
from tests.support import hpcdeploy, hpcdeploy_json, problem
from tests.unit.components.test_desired_state import SITE

HERE = (
    "connection: local\nbecome: false\nnodes: {here: {hosts: localhost}}\n"
    "software: {prefix: software}\n"
)


def entries(*rows):
    """Each row is a state, then any of: `failed`, `unfinished`, `limited`, and `to=ID` for a
    rollback.
    """
    made = []
    for number, (state, *marks) in enumerate(map(str.split, rows), 1):
        restores = next((int(mark[3:]) for mark in marks if mark.startswith("to=")), None)
        fields = {
            "format": 1,
            "id": number,
            "time": "",
            "by": "",
            "changes": [],
            "restores": restores,
        }
        fields |= {
            "command": "rollback" if restores else "apply",
            "limit": "n1" if "limited" in marks else None,
        }
        status = next((mark for mark in marks if mark in ("failed", "unfinished")), "done")
        made.append(Entry(**fields, state=None if state == "key" else state, status=status))
    return made


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (("a", "b"), 1),
        (("a", "b", "b", "key"), 1),
        (("a", "b failed", "c unfinished"), 1),
        (("a", "b limited", "c"), 1),
        (("a", "b", "a to=1"), 2),
        (("a", "b", "c", "a to=1 unfinished"), 1),
    ],
)
def test_rollback_goes_to_the_last_complete_state_before_the_latest(rows, expected):
    assert target(entries(*rows), None).id == expected


@pytest.mark.parametrize(
    ("rows", "wanted"), [((), None), (("a", "a"), None), (("a", "key"), 2), (("a",), 9)]
)
def test_rollback_with_nowhere_to_go_is_refused(rows, wanted):
    with pytest.raises(BadInput):
        target(entries(*rows), wanted)


def test_a_stored_state_comes_back_whole(load, channel, tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    text = SITE.replace(
        "    scheduler:", "    scheduler:\n      files: binary\n      health_check: 5m"
    )
    cluster = load(
        f"{text}    software: {{channels: [{channel}]}}\n"
        f"    environments: {{e: {{packages: python}}}}"
    )
    parts = desired_state(cluster, locks.for_use(cluster, ["e"], print), cluster.hosts.values())
    stored = Snapshot("é {{ text }}", parts)
    back = snapshot.unpack(stored.packed())
    assert (back.file, set(back.parts), back.digest) == (stored.file, set(parts), stored.digest)
    assert Snapshot(stored.file, parts[1:]).digest != stored.digest == Snapshot("", parts).digest


@pytest.mark.parametrize(
    ("packed", "said"),
    [
        (gzip.compress(b'{"format": 3}'), "newer"),
        (gzip.compress(b'{"format": 1}'), "damaged"),
        (b"\x1f", "damaged"),
    ],
    ids=["newer", "empty", "cut"],
)
def test_a_state_that_cannot_be_read_is_refused(packed, said):
    with pytest.raises(ValueError, match=said):
        snapshot.unpack(packed)


def test_rollback_empties_later_sections_and_keeps_to_todays_login_and_manage(load, monkeypatch):
    first = (
        "os: debian-12\nssh: {user: kim}\nnodes: {a: {hosts: a1, roles: [controller, compute]}}\n"
    )
    clusters = [
        load(first),
        load(f"{first}users: {{ada: {{uid: 2001}}}}\nscheduler: {{kind: slurm}}"),
    ]
    states = [Snapshot(c.document.text, desired_state(c, {}, c.hosts.values())) for c in clusters]
    monkeypatch.setattr(history, "state_of", lambda _, entry: states[entry.id - 1])

    then = earlier(
        load(first.replace("kim", "lin") + "manage: [users, scheduler]"),
        entries("a", "b", "key"),
        None,
    )
    assert "users" in [part.component for part in then.parts]
    assert {(part.section, part.resources) for part in then.parts} == {("users", ())}
    assert then.cluster.groups["a"].ssh.user == "lin"
    assert "a1: the section `scheduler` stays as it is" in then.not_undone


def test_the_lock_and_the_history_lie_only_on_hosts_that_may_be_written_to(load):
    text = (
        "os: debian-12\nnodes: {a: {hosts: 'a[1-9]'}, z: {hosts: z, roles: controller, "
        "manage: users}}"
    )
    assert lock_hosts(load(text)) == ["z", "a1", "a2"]
    assert lock_hosts(load(text.replace("manage: users", "manage: []"))) == ["a1", "a2", "a3"]


def test_the_second_admin_is_told_who_holds_the_lock(load, monkeypatch):
    cluster, problems = load(HERE), []
    monkeypatch.setenv("SUDO_USER", "kim")
    with locked(cluster, "rollback", "", problems) as lock:
        found = problem(hpcdeploy_json("apply", cluster.document.path, code=1), "locked")
        assert found["message"].startswith("kim@")
        assert "`rollback`" in found["message"]
        lock.require()
    with pytest.raises(Failure, match="no longer kept out"):
        lock.require()
    assert (
        hpcdeploy_json("apply", cluster.document.path, "--no-validate")["problems"]
        == problems
        == []
    )


def test_a_damaged_entry_is_left_out_and_a_newer_one_is_refused(write, tmp_path):
    file, folder = write(HERE), tmp_path / "software/.state/test/history"
    assert [hpcdeploy_json("apply", file, "--no-validate")["entry"] for _ in range(2)] == [1, None]
    assert hpcdeploy("history", file, "--show", "1").stdout == file.read_text()
    (folder / "000001.json").write_bytes(b"\xff{")
    assert hpcdeploy_json("apply", file, "--no-validate")["entry"] == 2
    document = hpcdeploy_json("history", file)
    assert (
        [entry["id"] for entry in document["entries"]],
        problem(document, "history")["severity"],
    ) == (
        [2],
        "warning",
    )
    (folder / "000003.json").write_text(json.dumps({"format": 2}))
    for command in ("history", "rollback", "apply"):
        assert problem(hpcdeploy_json(command, file, code=2), "newer-format")


def test_an_entry_of_a_command_that_a_later_release_adds_is_listed(fake):
    site = fake().deployed()
    controller = site.hosts["head1"]
    folder = "/var/lib/hpcdeploy/test/history"
    entry = json.loads(controller.text(f"{folder}/000001.json"))
    controller.write(f"{folder}/000002.json", json.dumps(entry | {"id": 2, "command": "later"}))
    document = site.run("history")
    assert document["problems"] == []
    assert [entry["command"] for entry in document["entries"]] == ["apply", "later"]
