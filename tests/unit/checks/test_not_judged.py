"""What was not looked at is never fine."""

import json
import os
from dataclasses import replace

import pytest

from hpcdeploy import api
from hpcdeploy.agent.health.result import not_judged, passed
from hpcdeploy.checks.engine.registry import all_checks
from hpcdeploy.checks.engine.untested import untested
from hpcdeploy.checks.store.evidence import StoredEvidence
from hpcdeploy.checks.suites import hosts
from tests.standins import devinfo, smi_xml, write_programs
from tests.support import checks, finding, problem
from tests.unit.checks.runners import command, validated, words

TWO = "nodes: {g: {hosts: 'g[1-2]', cpus: 8, gpus: {model: h100-sxm, count: 8}}}"
HERE = "connection: local\nbecome: false\nnodes: {here: {hosts: localhost, cpus: 1}}\n"


def problems(only, *found):
    record = StoredEvidence(format=1, cluster="c", level="full", only=only, user=None, hosts=[])
    results = [replace(say("Why.", hosts=own), id=check) for check, say, own in found]
    return [(problem.code, problem.severity) for problem in untested(record, results)]


@pytest.mark.parametrize(
    ("only", "found", "expected"),
    [
        (["scheduler.job"], [("scheduler.job", not_judged, "ab")], "error"),
        (["scheduler.job"], [("scheduler.job", not_judged, "")], "error"),
        (["scheduler"], [("scheduler.job", not_judged, "ab")], "error"),
        (
            ["scheduler.job"],
            [("scheduler.job", not_judged, "a"), ("scheduler.job", passed, "b")],
            "",
        ),
        (["site.checks"], [("site.own", passed, "a")], ""),
        (["gpu"], [("gpu", not_judged, "")], ""),
        ([], [("scheduler.job", not_judged, "ab")], ""),
        ([], [("host.os", passed, "ab"), ("net.bandwidth", not_judged, "ab")], "error"),
        ([], [("net.bandwidth", not_judged, "a"), ("net.bandwidth", passed, "bc")], "warning"),
        # The file turns it off.
        ([], [("net.bandwidth", not_judged, "")], ""),
    ],
)
def test_a_named_check_or_a_load_that_tested_nothing_fails_the_run(only, found, expected):
    assert problems(only, *found) == ([("not-tested", expected)] if expected else [])


def test_a_check_that_raises_is_not_judged_and_the_others_run(write, monkeypatch):
    monkeypatch.setattr(hosts, "judge_system", lambda *_: 1 / 0)
    result = api.validate(api.load(write(HERE)), only=["host"])
    assert words(result.checks, "host.os").startswith("skip: Not judged: the check broke (Zero")
    assert words(result.checks, "host.cpus").startswith("pass")
    assert (result.ok, [one.code for one in result.problems]) == (False, ["not-judged"])


def test_what_breaks_a_check_on_one_host_hides_no_other_hosts_fault(load):
    answers = {"g1": {"host.disk": "nonsense"}, "g2": {"host.disk": "0 9 4096 1 1 /"}}
    _, results = validated(load(TWO), answers, ["host.disk"])
    found = [(one.hosts, one.status) for one in results if one.id == "host.disk"]
    assert found == [(("g1",), "skip"), (("g2",), "fail")]


@pytest.mark.parametrize("piece", ["host", "gpu.state"])
def test_a_host_that_is_missing_from_saved_evidence_fails_the_run(write, load, tmp_path, piece):
    answers = {"g1": {"gpu.state": smi_xml(7)}, "g2": {"gpu.state": smi_xml(7)}}
    record = validated(load(TWO), answers, ["gpu.count"])[0].evidence.record
    del record.pieces[piece]["g2"]
    (tmp_path / "saved").write_text(record.model_dump_json())
    document = command("validate", write(TWO), "--from-evidence", tmp_path / "saved", code=1)
    assert [one["hosts"] for one in document["checks"] if one["incomplete"]] == [["g2"]]
    assert checks(document, "fail") == {"gpu.count": ["g1"]}
    assert problem(document, "not-judged")


def test_a_failure_does_not_go_with_its_whole_piece_of_evidence(write, tmp_path):
    file = write(f"{HERE}extras: {{x: {{checks: {{a: 'false', b: 'true'}}}}}}")
    saved = tmp_path / "saved"
    command("validate", file, "--only", "site", "--save-evidence", saved, code=1)
    record = json.loads(saved.read_text())
    del record["pieces"]["site.a"]
    saved.write_text(json.dumps(record))
    assert problem(command("validate", file, "--from-evidence", saved, code=1), "not-judged")


def test_validate_holds_a_host_to_its_past_until_an_admin_accepts_it(write, tmp_path, monkeypatch):
    def has_rails(count):
        listing = "".join(devinfo(f"mlx5_{number}") for number in range(count))
        write_programs(tmp_path / "bin", ibv_devinfo=f"echo '{listing}'", nvidia_smi="exit 9")

    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    file = write(HERE.replace("cpus: 1", "gpus: {model: h100-sxm, count: 8}"))
    validate = ("validate", file, "--only", "net.rdma")
    has_rails(8)
    command(*validate)
    has_rails(4)
    for _ in range(2):
        assert "the host had 8" in finding(command(*validate, code=1), "net.rdma")["message"]
    command(*validate, "--accept")
    command(*validate)


def test_an_id_that_was_split_still_selects_skips_and_sets_the_floor_of_its_parts(load):
    parts = {check.id: check.part_of for check in all_checks().values() if check.part_of}
    assert all(part.startswith(f"{whole}.") for part, whole in parts.items())
    overrides = "\nchecks: {gpu.pcie: {skip: known}, net.rdma: {min: 9GB/s}}"
    survey, results = validated(load(TWO + overrides), {"g1": {}}, ["gpu.pcie"], level="full")
    assert words(results, "gpu.pcie.load") == "skip: known"
    assert survey.minimum("net.rdma.writes") == 9
