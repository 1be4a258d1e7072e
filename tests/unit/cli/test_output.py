"""What `plan`, `apply` and `validate` print for people."""

import re

import pytest

from hpcdeploy.agent.health.result import Result
from hpcdeploy.base.wrapping import wrapped
from hpcdeploy.checks.store import last_checks
from hpcdeploy.checks.store.evidence import StoredEvidence
from hpcdeploy.cli import app, tables
from hpcdeploy.operations import validate
from tests.fake.site import CLUSTER
from tests.support import INTERNAL_NAME, ROOT

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIHk0Yl0cO3r2o8mGx0m7f2qk1m5c6b9d8e7f6a5b4c3d"
ADA = "ada: {uid: 2001}"


@pytest.fixture
def shown(capsys):
    def shown(site, command, *flags, code=0):
        capsys.readouterr()
        assert app.run([command, str(site.file), *flags]) == code
        out, err = capsys.readouterr()
        assert not INTERNAL_NAME.findall(err + out)
        return err + out

    return shown


@pytest.fixture
def lab(fake):
    """tests/lab/test_end_to_end.py holds the same on real hosts, with the environment."""
    text = (ROOT / "inventories/lab.yaml").read_text().partition("environments:")[0]
    return fake(text.replace("connection: lab\n", "").replace("10.77.0.", "192.0.2."))


def flat(text):
    return " ".join(text.split())


def result(check, status="pass", message="Fine."):
    return Result(check, status, ("node1", "node2"), message)


def test_a_first_plan_fits_in_50_lines_and_a_second_apply_in_12(lab, shown, monkeypatch):
    plan = shown(lab, "plan")
    assert len(plan.splitlines()) <= 50
    assert max(map(len, plan.splitlines())) <= 80
    assert re.match(r"Plan: \d+ changes on head1,node\[1-3\]", plan)
    assert "gives ada an account on head1,node[1-3]" in plan
    assert "No node is drained or rebooted." in plan
    assert "+ClusterName=lab" not in plan
    assert "+ClusterName=lab" in shown(lab, "plan", "--diff")
    assert "Slurm: made" in shown(lab, "apply", "--no-validate")

    passed = [result(f"host.{number}") for number in range(43)]
    monkeypatch.setattr(validate, "check_hosts", lambda *_, **__: passed)
    again = shown(lab, "apply")
    assert len(again.splitlines()) <= 12
    assert "All 43 checks passed" in again
    assert re.search(r"done .* apply: changed \d+ files", shown(lab, "history"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("mtu: 9000", "mtu: 1500", "drains node[1-3], to change addresses and MTU"),
        (ADA, "{}", "removes the user ada on head1,node[1-3]"),
        ("max_time: 30m", "max_time: 45m", "overwrites /etc/slurm/slurm.conf"),
        ("max_time: 30m", "max_time: 45m", "the file has changed the partition short"),
        (ADA, "ada: {uid: 2001, sudo: true}", "gives ada sudo on head1,node[1-3]"),
        (ADA, f"ada: {{uid: 2001, ssh_keys: [{KEY}]}}", "gives ada a new SSH key"),
        (ADA, f"{ADA}\n  eve: {{uid: 2009, groups: [ada]}}", "gives eve the group ada"),
    ],
)
def test_what_costs_or_grants_is_shown_without_a_flag(fake, shown, old, new, said):
    site = fake().deployed()
    site.edit((old, new))
    assert said in flat(shown(site, "plan"))
    if "the file has" not in said:
        assert said in shown(site, "plan", "--markdown")
        assert said in shown(site, "apply", "--yes", "--no-validate")
        assert "Going back to" in shown(site, "rollback", "--yes", "--no-validate")


def test_every_new_account_is_named_though_the_overview_is_cut(fake, shown):
    names = [f"u{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    users = "\n  ".join(f"{name}: {{uid: {3000 + n}}}" for n, name in enumerate(names))
    plan = flat(shown(fake(CLUSTER.replace(ADA, users)), "plan"))
    assert "add the users ua, ub, uc, ud, ue and 21 more" in plan
    assert f"gives {', '.join(names[:-1])} and uz an account" in plan


def test_a_check_within_apply_does_not_advise_apply(fake, shown, monkeypatch):
    site = fake().deployed()
    failed = Result("host.users", "fail", ("node1",), "ada is missing.", remedy="Run `apply`.")
    monkeypatch.setattr(validate, "check_hosts", lambda *_, **__: [failed])
    assert "ada is missing. `apply` did not mend it" in shown(site, "apply")


def test_status_fits_a_terminal_and_keeps_its_column(fake, capsys, monkeypatch):
    site = fake().deployed()
    site.run("node drain", "node1", "--reason", "the fan is loud " * 8)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    app.run(["status", str(site.file)])
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert any(re.match(r" {19}[a-z ]*fan is loud", line) for line in lines)


def test_a_reboot_is_shown_with_its_cause(fake, shown):
    gpus = "memory: 4GiB, gpus: {model: l4, count: 1}}\nnvidia: {driver: '580'}"
    site = fake(CLUSTER.replace("memory: 4GiB}", gpus).replace("debian-12", "ubuntu-24.04"))
    assert "reboots node[1-3], for the NVIDIA driver" in shown(site, "plan")


def test_a_failure_names_what_failed_and_what_is_left(fake, shown):
    site = fake()
    site.hosts["node2"].failing["command:home of ada"] = "No space left on device"
    said = shown(site, "apply", "--no-validate", code=1)
    assert "node2: Failed at the home of ada:\n    No space left on device" in said
    assert "Not made: 1 change on node2" in said


def test_the_question_is_a_list(fake, shown):
    site = fake().deployed()
    site.edit((ADA, "{}"), ("mtu: 9000", "mtu: 1500"))
    asked = shown(site, "apply", code=2)
    assert "This plan:\n  - removes the user ada on head1,node[1-3]" in asked
    assert "\n  - drains node[1-3]\nThere is no terminal" in asked


def test_only_what_did_not_pass_gets_a_row_and_failures_come_last(capsys):
    results = [
        result("net.mtu", "fail", "Frames are lost."),
        result("host.cpus"),
        result("gpu.ecc", "skip", "Not tested: no driver."),
        result("gpu.xid", "skip", "Not tested: no driver."),
    ]
    tables.print_checks(results)
    assert capsys.readouterr().out.splitlines() == [
        "SKIP  gpu.ecc, gpu.xid  node[1-2]  Not tested: no driver.",
        "FAIL  net.mtu  node[1-2]  Frames are lost.",
        "Checks: 1 passed, 1 failed, 2 skipped.",
    ]
    tables.print_checks(results, with_passed=True)
    assert "PASS  host.cpus  node[1-2]  Fine." in capsys.readouterr().out


def test_a_narrow_run_amends_what_status_says_of_the_last_checks(fake):
    cluster = fake().cluster

    def run(results, hosts=tuple(cluster.hosts), only=()):
        record = StoredEvidence(
            format=1, cluster="test", level="quick", only=only, hosts=hosts, user=None
        )
        last_checks.save(cluster, record, results)
        last = last_checks.read(cluster)
        return last.passed, last.failed

    assert run([result("host.cpus"), result("host.cpus"), result("net.mtu")]) == (3, [])
    assert run([result("net.mtu", "fail")], only=["net"]) == (3, ["net.mtu"])
    assert run([result("net.mtu")], hosts=["node1"]) == (3, ["net.mtu"])
    assert run([result("net.mtu")], only=["net"]) == (3, [])


def test_a_command_is_never_broken_over_two_lines():
    text = f"{'word ' * 14}`hpcdeploy history cluster.yaml --show 12` ends it."
    assert wrapped(text).splitlines()[1] == "  `hpcdeploy history cluster.yaml --show 12` ends it."
