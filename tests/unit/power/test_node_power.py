"""`node power`, and the key `bmc`, on simulated hosts."""

import json

import pytest

from hpcdeploy.agent.healing.reasons import SWITCHED_OFF
from hpcdeploy.agent.power.identity import Identity, Owners, identity_of
from hpcdeploy.spec import secrets
from tests.support import problem
from tests.unit.power.conftest import PASSWORD, said, switched


def power(site, hosts, action, *flags, code=0):
    return site.run("node power", hosts, action, *flags, code=code)


def test_status_reads_each_bmc_and_fails_for_one_that_is_silent(site):
    site.hosts["node2"].has_power = False
    site.hosts["node3"].bmc_answers = False
    document = power(site, "node[1-3]", "status", code=1)
    assert document["power"] == {"node1": "on", "node2": "off", "node3": "unknown"}
    assert "node3: it does not answer" in problem(document, "bmc")["message"]


def test_a_node_that_is_switched_off_is_not_called_broken_and_returns_checked(site):
    assert power(site, "node1", "off")["power"] == {"node1": "off"}
    site.clock.advance(3600)
    assert site.scheduler.reasons()["node1"].startswith(SWITCHED_OFF)
    assert power(site, "node1", "on")["resumed"] == ["node1"]
    assert switched(site) == [("node1", "off"), ("node1", "on")]
    assert (site.scheduler.reasons(), said(site, "failed")) == ({}, [])
    entries = [one for one in site.run("history")["entries"] if one["command"] == "node power"]
    assert sorted(one["summary"] for one in entries) == [["off"], ["on"]]


def test_a_node_that_missed_an_apply_while_it_was_off_catches_up_first(site):
    power(site, "node1", "off")
    site.edit(("users:\n", "users:\n  lin: {uid: 2002}\n"))
    site.apply("--yes")
    assert power(site, "node1", "on")["resumed"] == ["node1"]
    assert "lin" in site.hosts["node1"].accounts


def test_a_node_that_fails_its_checks_stays_out(site):
    site.hosts["node1"].faults.add("mount-lost")
    assert power(site, "node1", "cycle", code=1)["resumed"] == []
    assert site.scheduler.reasons()["node1"].startswith("storage.mounted")


def test_a_cycle_brings_a_frozen_node_back(site):
    site.hosts["node1"].is_frozen = True
    site.clock.advance(600)
    assert power(site, "node1", "cycle")["resumed"] == ["node1"]
    assert site.scheduler.reasons() == {}


def test_an_admins_drain_outlasts_the_power(site):
    site.run("node drain", "node1", "--reason", "new fan")
    power(site, "node1", "off")
    assert power(site, "node1", "on")["still_out"] == {"node1": "new fan"}
    site.clock.advance(600)
    assert site.scheduler.reasons() == {"node1": "new fan"}


def test_it_asks_before_it_ends_a_job_and_slurm_then_has_the_job_back_at_once(site):
    job = site.scheduler.submit(3600, "node1")
    site.clock.advance(1)
    assert (
        f"ends job {job.id}" in problem(power(site, "node1", "off", code=2), "confirm")["message"]
    )
    assert site.log == []
    assert power(site, "node1", "off", "--yes")["jobs"] == [job.id]
    assert job.state == "PENDING"


def test_a_job_that_starts_after_the_look_is_not_ended(site):
    drain = site.scheduler.drain

    def just_too_late(name, reason):
        site.scheduler.start_job(name, seconds=600)
        drain(name, reason)

    site.scheduler.drain = just_too_late
    assert problem(power(site, "node1", "off", code=1), "jobs-running")
    assert switched(site) == []


@pytest.mark.parametrize("hosts", ["login1", "node[1-2]"])
def test_it_asks_for_anything_but_one_idle_node(site, hosts):
    assert problem(power(site, hosts, "off", code=2), "confirm")


@pytest.mark.parametrize("action", ["off", "cycle"])
def test_the_controller_is_never_cut(site, action):
    power(site, "all", action, "--yes", "--force", code=2)
    assert switched(site) == []


@pytest.mark.parametrize(
    ("edits", "owner"),
    [
        ([("200 + n", "201 + n")], "node2"),
        (
            [("192.0.2.199", "192.0.2.190"), ("192.0.2.198", "192.0.2.191"), ("200 +", "198 +")],
            "head1",
        ),
    ],
)
def test_a_wrong_address_cuts_no_other_host_even_with_force(site, edits, owner):
    site.edit(*edits)
    site.hosts["node1"].is_frozen = True
    document = power(site, "node1", "cycle", "--yes", "--force", code=1)
    assert problem(document, "wrong-bmc")["message"].endswith(f"is that of {owner}.")
    assert site.log == []


def test_a_bmc_that_cannot_be_compared_with_its_host_needs_force(site):
    site.hosts["login1"].is_frozen = True
    assert problem(power(site, "login1", "cycle", "--yes", code=1), "unproven-bmc")
    assert switched(site) == []
    power(site, "login1", "cycle", "--yes", "--force")
    assert switched(site) == [("login1", "cycle")]


def test_a_node_is_turned_on_while_slurm_is_down(site):
    power(site, "node1", "off")
    site.scheduler.answering = False
    assert power(site, "node1", "on", code=1)["power"] == {"node1": "on"}


def test_the_password_is_a_secret_and_stays_in_its_file(site):
    power(site, "node1", "cycle")
    assert set(secrets.files(site.cluster).values()) == {"/root/bmc"}
    for host in site.hosts.values():
        having = [p for p, file in host.files.items() if PASSWORD.encode() in (file.content or b"")]
        assert having == (["/root/bmc"] if host.name == "head1" else [])
    assert "ipmitool" in site.hosts["head1"].packages - site.hosts["node1"].packages


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("200 + n", "200", "The BMC of node2 has 192.0.2.200, and so has the BMC of node1."),
        ("200 + n", "11 + n", "The BMC of node1 has 192.0.2.12, and so has node2."),
        ("192.0.2.200 + n", "{node1: 192.0.2.201}", "node[2-6] has no BMC address."),
        ("user: admin", "user: admin, certificates: /root/ca", "IPMI has no certificates."),
        ("user: admin", f"user: admin, password: {PASSWORD}", "password"),
    ],
)
def test_lint_names_a_mistake(site, old, new, message):
    site.file.write_text(site.file.read_text().replace(old, new))
    text = json.dumps(site.run("lint", code=2))
    assert (message in text, PASSWORD in text) == (True, False)


@pytest.mark.parametrize(
    "of_the_bmc",
    [
        "00112233-4455-6677-8899-AABBCCDDEEFF",
        " 33 22 11 00 55 44 77 66 88 99 aa bb cc dd ee ff\n",
        " ff ee dd cc bb aa 99 88 77 66 55 44 33 22 11 00\n",
    ],
)
def test_a_uuid_is_known_in_each_order_of_bytes(of_the_bmc):
    owners = Owners(
        {
            "node1": identity_of("00112233-4455-6677-8899-aabbccddeeff\n", ""),
            "node2": identity_of("00112233-4455-6677-8899-aabbccddffee\n", ""),
        }
    )
    assert owners.of(identity_of(of_the_bmc, "")) == "node1"


def test_a_value_that_is_blank_or_shared_names_no_host():
    assert not identity_of("03000200-0400-0500-0006-000700080009", "To be filled by O.E.M.")
    assert not identity_of("0" * 32, "0123456789")
    owners = Owners({"a": Identity("", "C42"), "b": Identity("", "C42"), "c": Identity("", "S7")})
    assert [owners.of(Identity("ab" * 16, serial)) for serial in ("C42", "S7")] == [None, "c"]


def test_the_history_names_the_jobs_that_a_power_cut_ends(site):
    job = site.scheduler.submit(3600, "node1")
    site.clock.advance(1)
    power(site, "node1", "off", "--yes")
    (entry,) = [one for one in site.run("history")["entries"] if one["command"] == "node power"]
    assert entry["summary"] == [f"off, under job {job.id}"]


@pytest.mark.parametrize("drained", [True, False])
def test_a_node_that_it_turns_on_loses_old_access_even_under_a_hold(site, drained):
    site.edit(("users:\n", "users:\n  lin: {uid: 2002}\n"))
    site.apply("--yes")
    if drained:
        site.run("node drain", "node1", "--reason", "new fan")
    power(site, "node1", "off")
    site.edit(("  lin: {uid: 2002}\n", ""))
    site.apply("--yes")
    turned_on = power(site, "node1", "on")
    assert turned_on["problems"] == []
    assert list(turned_on["still_out"].values()) == (["new fan"] if drained else [])
    assert site.run("plan")["changes"] == []
