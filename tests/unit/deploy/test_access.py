"""Users' groups, keys, ids and removal, on simulated hosts."""

import json
from dataclasses import replace

import pytest

from hpcdeploy.agent.probe.system import ReadAccount
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.deploy import supplies
from tests.fake.site import CLUSTER
from tests.support import changes, problem

HOSTS = ["head1", "node1", "node2", "node3"]
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKey ada@laptop"
KEYS = "/etc/ssh/hpcdeploy-keys/ada"
RETIRED = "  old: {hosts: node3, roles: [], addresses: {cluster: 192.0.2.13}}\nusers:"
ADA = f"  ada: {{uid: 2001, groups: [video, sudo], ssh_keys: {KEY}}}\n"
FILE = CLUSTER.replace("  ada: {uid: 2001}\n", f"{ADA}  lin: {{uid: 2002}}\n")


@pytest.fixture
def site(fake):
    return fake(FILE).deployed()


def groups_of_ada(site):
    return {tuple(host.accounts["ada"].groups) for host in site.hosts.values()}


def as_the_first_release_recorded(site):
    for host in site.hosts.values():
        (path,) = host.glob("*/owned/users-*.json")
        record = json.loads(host.text(path)) | {"resources": ["user:ada", "user:lin"]}
        del host.files[path], host.files[KEYS]
        host.write(path.replace("users-", "users-0"), json.dumps(record))


def test_a_new_users_groups_are_in_the_plan(fake):
    (change,) = (c for c in fake(FILE).run("plan")["changes"] if c["resource"] == "user:ada")
    assert change["diff"] == "uid 2001\njoin video\njoin sudo"


def test_a_group_that_the_file_takes_away_is_left_and_one_given_by_hand_stays(site):
    site.hosts["head1"].accounts["ada"].groups.append("docker")
    site.edit(("[video, sudo]", "[video]"))
    assert changes(site.apply("--yes"), action="remove") == {"membership:ada:sudo": HOSTS}
    assert groups_of_ada(site) == {("ada", "video"), ("ada", "video", "docker")}
    assert site.run("plan")["changes"] == []


def test_a_group_given_by_hand_and_then_declared_can_be_taken_away(site):
    for host in site.hosts.values():
        host.accounts["lin"].groups.append("sudo")
    for edit in (("2002}", "2002, groups: sudo}"), (", groups: sudo}", "}")):
        site.edit(edit)
        site.apply("--yes")
    assert site.hosts["node1"].accounts["lin"].groups == ["lin"]


def test_a_group_that_the_first_release_gave_is_found_in_the_history(site):
    as_the_first_release_recorded(site)
    assert changes(site.run("plan"), action="remove") == {}
    site.edit(("[video, sudo]", "[video]"))
    site.apply("--yes")
    assert groups_of_ada(site) == {("ada", "video")}


def test_a_group_that_is_not_there_is_refused_until_it_is_declared(site):
    site.edit(("[video, sudo]", "[video, sudo, vision]"))
    found = problem(site.run("plan", code=2), "no-group")
    assert found["message"] == "head1,node[1-3]: there is no group vision for ada to join."
    site.edit(("users:", "groups: {vision: {gid: 3001}}\nusers:"))
    site.apply()
    assert groups_of_ada(site) == {("ada", "sudo", "video", "vision")}


def test_keys_are_revoked_outside_the_home_with_no_question(site):
    assert site.hosts["node1"].text(KEYS) == f"{KEY}\n"
    site.edit((f", ssh_keys: {KEY}", ""))
    site.apply()
    assert {host.text(KEYS) for host in site.hosts.values()} == {""}


def as_before_the_upgrade(site):
    """Each home holds keys that the first release wrote."""
    for host in site.hosts.values():
        host.remove("command:mark the host as up to date")


def test_keys_that_the_first_release_left_in_homes_go_and_are_then_not_looked_for(site):
    as_before_the_upgrade(site)
    assert changes(site.apply())["command:keys in the home of ada"] == HOSTS
    site.edit(("max_time: 30m", "max_time: 45m"))
    site.apply("--limit", "head1", code=None)
    # Other hosts may still need the keys in the home.
    assert "clear the old keys of ada" not in site.hosts["head1"].commands
    for time in ("50m", "55m"):
        site.edit(("max_time: 45m" if time == "50m" else "max_time: 50m", f"max_time: {time}"))
        site.apply()
    assert "clear the old keys of ada" in site.hosts["head1"].commands
    for host in site.hosts.values():
        hanging(host, "/home/ada/.ssh")
    assert site.run("plan")["changes"] == []


def test_a_failure_in_one_users_home_holds_back_nothing_else(site):
    as_before_the_upgrade(site)
    for host in site.hosts.values():
        host.remove("command:home of lin")
        host.failing["command:keys in the home of ada"] = "Permission denied"
    site.edit(("max_time: 30m", "max_time: 45m"))
    document = site.apply(code=1)
    assert changes(document, status="failed") == {"command:keys in the home of ada": HOSTS}
    assert changes(document, status="blocked") == {}
    assert "Permission denied" in problem(document, "failed")["message"]
    assert "00:45:00" in site.hosts["head1"].text("/etc/slurm/slurm.conf")


def hanging(host, cue):
    """The host's questions that hold the cue get no answer."""
    answer = host.answer

    def some_hang(question):
        if cue in repr(question):
            raise TimeoutError("no answer in 60 s")
        return answer(question)

    host.answer = some_hang


def test_a_home_that_hangs_fails_that_users_step_alone(site):
    as_before_the_upgrade(site)
    for host in site.hosts.values():
        hanging(host, "/home/lin/.ssh")
    site.edit(("[video, sudo]", "[video]"), ("max_time: 30m", "max_time: 45m"))
    document = site.apply("--yes", code=1)
    assert "keys in the home of lin" in problem(document, "unknown-state")["message"]
    assert groups_of_ada(site) == {("ada", "video")}
    assert "00:45:00" in site.hosts["head1"].text("/etc/slurm/slurm.conf")


@pytest.mark.parametrize("trouble", ["unreadable", "earlier stage", "another account"])
def test_taking_access_back_waits_for_nothing_else_on_the_host(site, trouble):
    node = site.hosts["node1"]
    if trouble == "unreadable":
        hanging(node, "/etc/hosts")
    elif trouble == "earlier stage":
        node.remove("block:/etc/hosts")
        node.failing["block:/etc/hosts"] = "No space left on device"
    else:
        site.edit(("users:\n", "users:\n  aa: {uid: 2009}\n"))
        node.failing["user:aa"] = "cannot lock /etc/passwd"
    site.edit((f"[video, sudo], ssh_keys: {KEY}", "[video]"), ("  lin: {uid: 2002}\n", ""))
    site.apply("--yes", code=1)
    assert (node.accounts["ada"].groups, node.text(KEYS)) == (["ada", "video"], "")
    assert node.accounts["lin"].expiry_day == "1"


def test_taking_access_back_waits_for_no_download(site, monkeypatch):
    def fail(*_, **__):
        raise Failure(Problem("download", "The channel does not answer.", "Try again."))

    monkeypatch.setattr(supplies, "fetch", fail)
    site.edit(("[video, sudo]", "[video]"))
    assert problem(site.apply("--yes", code=1), "download")
    assert groups_of_ada(site) == {("ada", "video")}


@pytest.mark.parametrize("edit", [("[video, sudo]", "[video]"), ("AAAAIKey", "AAAAINew")])
def test_who_loses_a_group_or_a_key_is_logged_out_after_a_question(site, edit):
    head = site.hosts["head1"]
    head.answers[ReadAccount] = lambda q: replace(head._read_account(q), is_logged_in=True)
    site.edit(("ada@laptop", "ada@home"))
    assert site.apply()["consequences"] == []
    site.edit(edit)
    assert "ends the open logins of ada" in problem(site.apply(code=2), "confirm")["message"]
    assert changes(site.apply("--yes"))["command:end the logins of ada"] == ["head1"]


@pytest.mark.parametrize("moved", ["uid: 2005", "uid: 2002, gid: 2005", "uid: 2002, home: /u/lin"])
def test_another_uid_gid_or_home_needs_adopt_and_is_asked_about(site, moved):
    site.edit(("uid: 2002", moved))
    assert "--adopt users" in problem(site.apply("--yes", code=2), "adopt")["remedy"]
    assert "gives lin " in problem(site.apply("--adopt", "users", code=2), "confirm")["message"]
    assert site.log == []
    assert changes(site.apply("--adopt", "users", "--yes"))["user:lin"] == HOSTS


def test_another_uid_comes_to_all_hosts_or_to_none(site):
    def refusal(code, *flags):
        return problem(site.apply("--adopt", "users", "--yes", *flags, code=2), code)["message"]

    site.edit(("uid: 2002", "uid: 2005"))
    assert "leaves out node[2-3]" in refusal("all-or-none", "--limit", "head1,node1")
    site.hosts["node3"].reachable = False
    assert "leaves out node3" in refusal("all-or-none")
    site.hosts["node3"].reachable = True
    site.hosts["head1"].logged_in.add("lin")
    assert refusal("user-busy").startswith("head1: lin has processes")
    site.hosts["head1"].logged_in.clear()
    site.scheduler.start_job(user="lin")
    assert "lin has job 1" in refusal("user-busy")
    assert site.log == []


def test_a_uid_that_was_someones_is_not_given_out_unasked(site):
    for edit in (("uid: 2002", "uid: 2005"), ("[video, sudo]", "[video]")):
        site.edit(edit)
        site.apply("--adopt", "users", "--yes")
    site.edit(("users:\n", "users:\n  sam: {uid: 2002}\n"))
    assert (
        "gives sam the uid 2002 that lin had" in problem(site.apply(code=2), "confirm")["message"]
    )


@pytest.mark.parametrize("kind", ["slurm", "pbs", "gridengine"])
def test_removing_a_user_names_her_jobs_and_takes_all_that_she_was_given(fake, kind):
    site = fake(FILE.replace("kind: slurm", f"kind: {kind}").replace("2001,", "2001, sudo: true,"))
    site.deployed()
    site.scheduler.start_job("node1", user="lin")
    site.scheduler.start_job("node2", user="ada")
    site.edit((ADA.replace("2001,", "2001, sudo: true,"), ""))
    scripts = {}
    site.before_applying = lambda host, r: scripts.setdefault((host, r.name), vars(r).get("script"))
    assert "disables ada, who has job 2:" in problem(site.apply(code=2), "confirm")["message"]
    assert list(changes(site.apply("--yes"), action="remove")) == ["user:ada"]
    on_head, on_node = (scripts[host, "remove user:ada"] for host in ("head1", "node2"))
    for taken in ("gpasswd -d ada sudo", f"rm -f {KEYS}", "rm -f /etc/sudoers.d/hpcdeploy-ada"):
        assert taken in on_node
    assert site.cluster.queue.hold("ada") in on_head
    # Only where she has a job are logins without a terminal spared.
    ends = {host: scripts[host, "remove user:ada"].count(", False, True)") for host in HOSTS}
    assert ends == {"head1": 0, "node1": 0, "node2": 1, "node3": 0}


@pytest.mark.parametrize("left", ["users:\n", ""], ids=["a bare key", "no key"])
def test_deleting_the_last_user_takes_her_access(fake, left):
    site = fake(CLUSTER.replace("2001", "2001, sudo: true")).deployed()
    site.edit(("users:\n  ada: {uid: 2001, sudo: true}\n", left))
    assert "removes the user ada" in problem(site.apply(code=2), "confirm")["message"]
    assert changes(site.apply("--yes"), action="remove")["user:ada"] == HOSTS


def test_a_retired_node_loses_its_users_and_the_other_hosts_keep_them(site):
    site.scheduler.start_job("node1", user="ada")
    site.edit(("node[1-3]", "node[1-2]"), ("users:", RETIRED))
    document = site.apply("--yes")
    assert changes(document, action="remove")["user:ada"] == ["node3"]
    assert document["consequences"] == []


def test_a_removed_user_is_not_let_back_in_unasked(site):
    site.edit((ADA, ""))
    site.apply("--yes")
    site.edit(("users:\n", "users:\n  ada: {uid: 2001}\n"))
    assert "lets ada log in again" in problem(site.apply(code=2), "confirm")["message"]


def test_a_retired_node_gets_its_service_accounts_back_unasked(site):
    site.edit(("node[1-3]", "node[1-2]"), ("users:", RETIRED))
    assert changes(site.apply("--yes"), action="remove")["user:slurm"] == ["node3"]
    site.edit((RETIRED, "users:"), ("node[1-2]", "node[1-3]"))
    (change,) = [c for c in site.run("plan")["changes"] if c["resource"] == "user:slurm"]
    assert (change["diff"], change["consequence"]) == ("unlock", None)


def test_nothing_is_taken_from_the_account_that_logs_in_until_another_does(site):
    machines = {name: host.machine for name, host in site.hosts.items()}
    for host in site.hosts.values():
        host.machine = type(host.machine)(**vars(host.machine) | {"login": "ada"})
    site.edit((ADA, ""), ("  lin: {uid: 2002}\n", "  sam: {uid: 2003}\n"))
    document = site.apply("--yes")
    assert list(changes(document, action="remove")) == ["user:lin"]
    assert problem(document, "own-account")["severity"] == "warning"
    for name, host in site.hosts.items():
        host.machine = machines[name]
    assert list(changes(site.apply("--yes"), action="remove")) == ["user:ada"]


def test_a_folder_that_is_there_passes_to_a_group_only_with_adopt(site):
    site.hosts["head1"].write("/projects/vision", None, 0o755)
    site.edit(("users:", "groups: {vision: {gid: 3001, folder: /projects/vision}}\nusers:"))
    found = problem(site.apply("--yes", code=2), "adopt")
    assert found["message"].startswith("head1: the folder /projects/vision was there first")


def state_of(site, name):
    return next(n["state"] for n in site.run("status", code=None)["nodes"] if n["host"] == name)


def test_a_node_that_was_down_while_access_was_taken_returns_only_after_an_apply(site):
    node = site.hosts["node3"]
    node.reachable = False
    site.clock.advance(900)
    site.edit(("[video, sudo]", "[video]"))
    for command in ("apply --no-validate --yes", "apply --no-validate", "plan", "status"):
        assert problem(site.run(command), "access-stays")["message"].startswith("node3 is away")
    node.reachable = True
    site.clock.advance(900)
    assert state_of(site, "node3") == "drained"
    status = site.run("status", code=1)
    assert problem(status, "access-stays")["message"].startswith("node3 still gives access")
    site.apply("--yes")
    site.clock.advance(900)
    assert (state_of(site, "node3"), groups_of_ada(site)) == ("idle", {("ada", "video")})


def cut_off(site, monkeypatch, *names):
    reply = site._reply
    monkeypatch.setattr(site, "_reply", lambda q: "timed out" if q.host in names else reply(q))


def test_a_node_in_service_that_misses_a_revocation_is_drained(site, monkeypatch):
    cut_off(site, monkeypatch, "node3")
    site.edit(("[video, sudo]", "[video]"))
    assert "drains node3" in problem(site.apply(code=2), "confirm")["message"]
    assert problem(site.apply("--yes", code=1), "access-stays")["severity"] == "error"
    assert list(site.scheduler.reasons()) == ["node3"]


def test_a_broken_link_of_the_admins_does_not_drain_the_cluster(site, monkeypatch):
    cut_off(site, monkeypatch, "node2", "node3")
    site.edit(("[video, sudo]", "[video]"))
    site.apply("--yes", code=1)
    assert site.scheduler.reasons() == {}
    assert problem(site.run("status", code=1), "access-stays")["message"].startswith("node[2-3]")


def test_a_revocation_that_a_limit_keeps_from_hosts_fails_until_all_have_it(site):
    site.edit((f", ssh_keys: {KEY}", ""))
    stays = problem(site.apply("--yes", "--limit", "head1,node1", code=1), "access-stays")
    assert "stays on node[2-3]" in stays["message"]
    assert site.run("status", code=1)["behind"] == ["node2", "node3"]
    site.apply("--yes", "--limit", "node[2-3]")
    assert site.run("status")["behind"] == []


def test_resume_refuses_a_node_that_still_gives_access_that_was_taken_back(site):
    site.run("node drain", "node[2-3]", "--reason", "fan")
    site.edit((f", ssh_keys: {KEY}", ""))
    refused = site.run("node resume", "node3", code=1)
    assert problem(refused, "access-stays")["message"].startswith("node3 still")
    site.apply("--yes", "--limit", "head1,node[1-2]", code=1)
    refused = site.run("node resume", "node[2-3]", code=1)
    assert (refused["resumed"], site.scheduler.reasons()) == (["node2"], {"node3": "fan"})
    site.apply("--yes")
    assert site.run("node resume", "node3")["resumed"] == ["node3"]
