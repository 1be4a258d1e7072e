"""What the history tells about a plan: a file that is cut short or old, and edits by hand."""

import json

import pytest

from hpcdeploy.deploy import history
from tests.fake.site import CLUSTER
from tests.lab.harness import _ONLY_UNDOES
from tests.support import problem

CONF = "/etc/slurm/slurm.conf"
HISTORY = "/var/lib/hpcdeploy/test/history"
BO = ("ada: {uid: 2001}", "ada: {uid: 2001}\n  bo: {uid: 2002}")


def statuses(site):
    return [entry["status"] for entry in site.run("history")["entries"]]


def test_a_file_that_is_cut_short_is_asked_about(fake):
    site = fake(CLUSTER + "variables: {HF_HOME: /data/hf}\n").deployed()
    site.edit(("variables: {HF_HOME: /data/hf}\n", ""))
    assert "lacks the `variables` of entry 1" in problem(site.apply(code=2), "confirm")["message"]
    assert site.log == []


def test_an_older_copy_of_the_file_names_the_entry_that_it_would_undo(fake):
    site = fake(CLUSTER.replace(*BO)).deployed()
    site.edit(BO[::-1])
    site.apply("--yes")
    # The copy has an edit of its own too.
    site.edit(BO, ("max_time: 30m", "max_time: 45m"))
    entry = site.run("history")["entries"][1]
    undoing = f"undoes entry 2 of the history, by {entry['by']} at {entry['time']}"
    assert undoing in site.run("plan")["consequences"]
    assert undoing in problem(site.apply(code=2), "confirm")["message"]
    assert site.hosts["node1"].accounts["bo"].expiry_day


def with_a_revocation(fake, given):
    """Gives the site after one admin took something from ada and changed a limit."""
    site = fake(CLUSTER.replace("uid: 2001", f"uid: 2001, {given}")).deployed()
    older = site.file.read_text()
    site.edit((f", {given}", ""), ("max_time: 30m", "max_time: 65m"))
    site.apply("--yes")
    return site, older


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("sudo: true", "users.ada.sudo"),
        ("groups: [sudo]", "users.ada.groups.sudo"),
        ("ssh_keys: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKey", "users.ada.ssh_keys.NTE5AAAAIKey"),
    ],
)
def test_an_older_copy_with_an_overlapping_edit_gives_no_access_back_unasked(fake, given, named):
    site, older = with_a_revocation(fake, given)
    site.file.write_text(older.replace("max_time: 30m", "max_time: 50m"))
    (asked,) = site.run("plan")["consequences"]
    assert (asked.startswith("undoes entry 2"), asked.endswith(f", in {named}")) == (True, True)
    assert asked in problem(site.apply(code=2), "confirm")["message"]


def test_an_older_copy_names_an_entry_once_with_the_access_that_comes_back(fake):
    site, older = with_a_revocation(fake, "sudo: true")
    site.edit(("max_time: 65m", "max_time: 70m"))
    site.apply()
    site.file.write_text(older)
    (asked,) = site.run("plan")["consequences"]
    assert asked.endswith(", and 1 after it, also in users.ada.sudo")
    assert _ONLY_UNDOES.fullmatch(problem(site.apply(code=2), "confirm")["message"])


def test_that_holds_for_a_copy_older_than_the_files_that_are_compared(fake, monkeypatch):
    monkeypatch.setattr(history, "_RECENT", 1)
    site, older = with_a_revocation(fake, "sudo: true")
    site.file.write_text(older)
    assert "in users.ada.sudo" in problem(site.apply(code=2), "confirm")["message"]


def test_a_rollback_gives_no_access_back_unasked(fake):
    site, _ = with_a_revocation(fake, "sudo: true")
    refusal = site.run("rollback", "--no-validate", code=2)
    assert "in users.ada.sudo" in problem(refusal, "confirm")["message"]


def test_an_older_copy_lifts_no_expiry_date_unasked(fake):
    site = fake().deployed()
    site.edit(("2001", "2001, expires: 2030-06-30"), ("max_time: 30m", "max_time: 65m"))
    site.apply()
    site.edit((", expires: 2030-06-30", ""), ("max_time: 65m", "max_time: 50m"))
    assert site.run("plan")["consequences"][0].endswith("in users.ada.expires")


def test_a_new_value_and_mending_drift_are_not_asked_about(fake):
    site = fake().deployed()
    site.edit(("max_time: 30m", "max_time: 45m"))
    site.apply()
    site.edit(("max_time: 45m", "max_time: 50m"))
    site.apply()
    site.hosts["node1"].remove("service:munge")
    assert site.apply()["consequences"] == []


def test_taking_back_ones_own_failed_change_is_not_asked_about(fake):
    site = fake().deployed()
    site.edit(("max_time: 30m", "max_time: 45m"))
    site.hosts["head1"].failing["service:slurmctld"] = "fatal"
    site.apply(code=1)
    site.hosts["head1"].failing.clear()
    site.edit(("max_time: 45m", "max_time: 30m"))
    assert site.apply()["consequences"] == []


def test_an_edit_by_hand_is_kept_and_the_output_says_where(fake):
    site = fake().deployed()
    head = site.hosts["head1"]
    edited = head.text(CONF) + "MaxArraySize=9\n"
    head.write(CONF, edited)
    copy = problem(site.apply(), "hand-edit")["message"].split()[-1].removesuffix(".")
    assert head.text(copy) == edited
    assert "MaxArraySize" not in head.text(CONF)


def test_a_file_as_an_earlier_run_wrote_it_is_no_edit_by_hand(fake):
    site = fake().deployed()
    site.edit(("max_time: 30m", "max_time: 45m"))
    assert site.apply()["problems"] == []


def test_an_entry_of_a_later_release_is_listed_whole_and_the_next_one_follows_it(fake):
    site = fake().deployed()
    later = {"id": 2, "time": "", "by": "bo", "command": "new", "status": "odd", "more": 1}
    site.hosts["head1"].write(f"{HISTORY}/000002.json", json.dumps({"format": 1, **later}))
    document = site.run("history")
    assert document["problems"] == []
    assert later.items() <= document["entries"][1].items()
    site.edit(("max_time: 30m", "max_time: 45m"))
    assert site.apply()["entry"] == 3


def test_a_run_that_missed_a_host_is_partial(fake):
    site = fake()
    site.hosts["node2"].reachable = False
    site.apply(code=1)
    (entry,) = site.run("history")["entries"]
    assert (entry["status"], entry["missed"]) == ("partial", "node2")


def test_a_run_that_waited_in_vain_for_jobs_is_held(fake):
    site = fake().deployed()
    site.scheduler.start_job("node3")
    site.edit(("node[1-3]", "node[1-2]"))
    site.apply("--yes", "--wait", "1m", code=1)
    assert statuses(site) == ["done", "held"]
