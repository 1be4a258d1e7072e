"""A node that is known to be out fails no command, and catches up before its next job."""

import pytest

from hpcdeploy.agent.healing.questions import Overview
from hpcdeploy.agent.healing.record import Fault, Hold, Record
from hpcdeploy.agent.health.result import Result
from hpcdeploy.checks.engine import expected_failures
from tests.fake.site import CLUSTER
from tests.support import problem

ADD_LIN = ("users:\n", "users:\n  lin: {uid: 2002}\n")
SUDO = ("ada: {uid: 2001}", "ada: {uid: 2001, sudo: true}")


@pytest.fixture
def site(fake):
    return fake().deployed()


def switch_off(site, name, drained=True):
    if drained:
        site.run("node drain", name, "--reason", "fan")
    site.hosts[name].reachable = False
    site.clock.advance(900)


def switch_on(site, name):
    site.hosts[name].reboot()
    site.clock.advance(900)


def missed(site, drained=True):
    switch_off(site, "node3", drained)
    site.edit(ADD_LIN)
    assert site.apply("--yes")["away"] == ["node3"]
    return site.scheduler.submit(10**6, "node3")


def test_a_reviewed_change_goes_through_while_a_node_is_away(site, tmp_path):
    switch_off(site, "node3")
    site.edit(ADD_LIN)
    plan = site.run("plan", "-o", str(tmp_path / "plan.json"), "--markdown")
    assert (plan["away"], plan["problems"]) == (["node3"], [])
    assert "Away, and left for later: `node3`" in plan["markdown"]
    assert site.apply("--plan", str(tmp_path / "plan.json"))["away"] == ["node3"]
    assert site.run("plan", "--exit-code")["away"] == ["node3"]
    status = site.run("status")
    assert (status["away"], status["behind"]) == (["node3"], ["node3"])
    assert site.run("validate", "--only", "host.reachable")["away"] == ["node3"]


def test_a_saved_plan_outlasts_a_node_that_is_taken_out_since(site, tmp_path):
    site.edit(ADD_LIN)
    site.run("plan", "-o", str(tmp_path / "plan.json"))
    switch_off(site, "node3")
    assert site.apply("--plan", str(tmp_path / "plan.json"))["away"] == ["node3"]


@pytest.mark.parametrize("command", ["plan", "apply --no-validate", "status"])
def test_a_surprise_still_fails(site, command):
    switch_off(site, "node3")
    site.hosts["node2"].reachable = False
    document = site.run(command, code=1)
    assert problem(document, "unreachable")["message"].startswith("Cannot reach node2:")
    assert document["away"] == ["node3"]


def test_a_node_that_is_away_and_refuses_the_login_gets_a_warning(site, monkeypatch):
    switch_off(site, "node3")
    reply = site._reply
    refusal = "Host key verification failed."
    monkeypatch.setattr(site, "_reply", lambda q: refusal if q.host == "node3" else reply(q))
    assert refusal in problem(site.apply(), "unreachable")["message"]


def test_to_name_only_a_node_that_is_away_is_to_expect_it_back(site):
    switch_off(site, "node3")
    site.apply("--limit", "node3", code=1)
    site.run("validate", "--only", "host.reachable", "--limit", "node3", code=1)


def test_a_cluster_whose_nodes_have_all_failed_is_not_fine(site):
    for name in ("node1", "node2", "node3"):
        site.hosts[name].faults.add("gpu-ecc")
    site.clock.advance(900)
    assert problem(site.run("status", code=1), "no-nodes")


def test_a_file_server_is_never_away(fake):
    site = fake(CLUSTER + "storage: {data: {kind: nfs, server: node3, path: /data}}\n").deployed()
    switch_off(site, "node3")
    assert site.run("plan", code=1)["away"] == []


def test_resume_brings_the_node_up_to_date_first(site):
    job = missed(site)
    assert problem(site.run("node resume", "node3", code=1), "behind")
    switch_on(site, "node3")
    assert site.run("node resume", "node3")["resumed"] == ["node3"]
    site.clock.advance(10)
    assert (job.state, "lin" in site.hosts["node3"].accounts) == ("RUNNING", True)
    assert site.scheduler.reservations == {}


def test_resume_disables_a_removed_user_who_still_has_a_job(site):
    site.scheduler.start_job("node1", user="ada")
    switch_off(site, "node3")
    site.edit(("ada: {uid: 2001}", "lin: {uid: 2002}"))
    assert "disables ada, who has job" in " ".join(site.apply("--yes")["consequences"])
    switch_on(site, "node3")
    assert site.run("node resume", "node3")["resumed"] == ["node3"]
    assert site.run("plan")["changes"] == []


def test_resume_applies_no_edit_that_the_cluster_has_not_had(site):
    missed(site)
    switch_on(site, "node3")
    site.edit(SUDO)
    site.log.clear()
    assert "not the one" in problem(site.run("node resume", "node3", code=1), "behind")["message"]
    assert site.log == []


def by_healing(site):
    pass


def by_scontrol(site):
    site.scheduler.resume("node3")


def by_a_reboot(site):
    site.run("node reboot", "node3", "--yes")


def with_the_records_lost(site):
    del site.hosts["head1"].files["/var/lib/hpcdeploy/test/nodes.json"]
    site.scheduler.resume("node3")


@pytest.mark.parametrize("returned", [by_healing, by_scontrol, by_a_reboot, with_the_records_lost])
def test_whoever_returns_it_no_job_starts_before_it_has_caught_up(site, returned):
    job = missed(site, drained=False)
    switch_on(site, "node3")
    returned(site)
    site.clock.advance(900)
    assert job.state == "PENDING"
    assert site.run("status", code=1)["behind"] == ["node3"]
    assert site.apply("--yes")["caught_up"] == ["node3"]
    site.clock.advance(10)
    assert job.state == "RUNNING"


def test_it_takes_no_healer_to_keep_jobs_off(fake):
    site = fake(CLUSTER.replace("  kind: slurm\n", "  health_check: off\n")).deployed()
    job = missed(site)
    switch_on(site, "node3")
    by_scontrol(site)
    site.clock.advance(900)
    assert job.state == "PENDING"
    site.apply("--yes")
    site.clock.advance(10)
    assert job.state == "RUNNING"


def test_a_run_that_is_killed_has_noted_who_misses_it(site):
    switch_off(site, "node3")
    site.edit(ADD_LIN)

    def interrupt(host, resource):
        raise KeyboardInterrupt

    site.before_applying = interrupt
    site.apply("--yes", code=130)
    assert site.run("status")["behind"] == ["node3"]


def test_an_apply_of_the_same_file_leaves_a_node_free_to_return(site):
    switch_off(site, "node3", drained=False)
    site.apply()
    switch_on(site, "node3")
    assert site.scheduler.reasons() == {}


def test_a_node_that_had_only_just_died_does_not_return_behind(site):
    site.hosts["node3"].reachable = False
    site.edit(ADD_LIN)
    site.apply("--yes", code=1)
    switch_on(site, "node3")
    assert "catch up" in site.scheduler.reasons()["node3"]


def test_a_change_that_fails_on_the_node_leaves_it_behind(site):
    missed(site, drained=False)
    switch_on(site, "node3")
    site.hosts["node3"].failing["user:lin"] = "No space left"
    assert site.apply("--yes", code=1)["caught_up"] == []


def judged(record, *results):
    expected = expected_failures.by_host(Overview({"node3": record}), {"node3"})
    return [(one.status, one.hosts) for one in expected_failures.as_warnings(results, expected)]


def test_only_a_known_fault_becomes_a_warning():
    known = Record(faults={"gpu.count": Fault("gpu.count", "")})
    count = Result("gpu.count", "fail", ("node2", "node3"), "7 GPUs.")
    assert judged(known, count) == [("fail", ("node2",)), ("warn", ("node3",))]
    assert judged(known, Result("host.disk", "fail", ("node3",), "")) == [("fail", ("node3",))]
    assert judged(Record(hold=Hold("fan", "ada", 0)), count) == [("fail", ("node2", "node3"))]
    between = Result("net.mtu.path", "fail", ("node2", "node3"), "", pinned=False)
    assert judged(known, between) == [("fail", ("node2", "node3"))]


@pytest.mark.parametrize("edit", [("mtu: 9000", "mtu: 1500"), ("memory: 4GiB", "memory: 3GiB")])
def test_a_change_that_drains_nodes_goes_round_the_one_that_is_away(site, edit):
    switch_off(site, "node3")
    site.edit(edit)
    assert site.apply("--yes")["away"] == ["node3"]
    site.run("status")
    switch_on(site, "node3")
    assert site.run("node resume", "node3")["resumed"] == ["node3"]
    assert (site.run("plan")["changes"], site.scheduler.reasons()) == ([], {})


@pytest.mark.parametrize("kind", ["pbs", "gridengine"])
def test_other_schedulers_keep_a_node_that_is_behind_drained(fake, kind):
    site = fake(CLUSTER.replace("kind: slurm", f"kind: {kind}")).deployed()
    switch_off(site, "node3")
    site.edit(ADD_LIN)
    assert site.apply("--yes")["away"] == ["node3"]
    switch_on(site, "node3")
    assert site.run("node resume", "node3")["resumed"] == ["node3"]
    assert "lin" in site.hosts["node3"].accounts
