"""The command, on this machine with stand-ins for a GPU host's programs, and on saved evidence."""

import json
import os
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from tests.standins import nvlinks, smi_program, smi_xml, write_programs
from tests.support import checks, finding, hpcdeploy, hpcdeploy_json, problem
from tests.unit.checks.runners import command

HERE = (
    "connection: local\nbecome: false\n"
    "nodes: {here: {hosts: localhost, gpus: {model: h100-sxm, count: 8}}}\n"
)
MARKUP = '<img src=x onerror="alert(1)">&\x1b[2J'


def with_programs(tmp_path, xml=None, **others):
    folder = write_programs(
        tmp_path / "bin", nvidia_smi=smi_program(xml or smi_xml(), nvlinks(*[18] * 8)), **others
    )
    return {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}"}


def test_faults_that_nvidia_smi_shows_reach_every_report(write, tmp_path):
    environment = with_programs(
        tmp_path, smi_xml(pending="Yes"), dmesg=f"printf '%s' '{MARKUP}' >&2; exit 1"
    )
    files = {flag: tmp_path / flag[2:] for flag in ("--html", "--junit", "--prometheus")}
    done = hpcdeploy(
        "validate", write(HERE), "--only", "gpu", *sum(files.items(), ()), env=environment, code=1
    )
    assert re.search(r"FAIL +gpu.ecc +localhost +GPU 7: bad memory", done.stdout)
    assert "\x1b" not in done.stdout

    cases = {
        case.get("name"): [child.tag for child in case]
        for case in ElementTree.parse(files["--junit"]).iter("testcase")
    }
    assert (cases["gpu.ecc"][0], cases["gpu.xid"][0], cases["gpu.nvlink"]) == (
        "failure",
        "skipped",
        ["system-out"],
    )

    series = [
        line.rsplit(" ", 1)
        for line in files["--prometheus"].read_text().splitlines()
        if line[0] != "#"
    ]
    metrics = dict(series)
    assert len(metrics) == len(series)
    assert metrics['hpcdeploy_check_status{cluster="test",check="gpu.ecc",host="localhost"}'] == "3"
    assert (
        metrics[
            'hpcdeploy_check_measured{cluster="test",check="gpu.count",host="localhost",unit="GPUs"}'
        ]
        == "8"
    )

    attributes, text, page = set(), [], HTMLParser()
    page.handle_starttag, page.handle_data = (
        lambda tag, own: attributes.update([tag], dict(own)),
        text.append,
    )
    page.feed(files["--html"].read_text())
    assert not attributes & {"img", "script", "link", "src", "href", "onerror"}
    assert MARKUP[:-4] in "".join(text)


@pytest.mark.parametrize(
    ("program", "status", "words"),
    [
        (
            "echo '  4294967296  1073741824  float  sum  -1  15600  275.3  481.3  0  15600  "
            "275.3  481.3  0'",
            "pass",
            "481",
        ),
        (
            "echo '  4294967296  1073741824  float  sum  -1  156000  27.5  48.1  0  156000  "
            "27.5  48.1  0'",
            "fail",
            "floor of 322",
        ),
        (
            "echo '  4294967296  1073741824  float  sum  -1  15600  275.3  481.3  2  15600  "
            "275.3  481.3  0'",
            "fail",
            "wrong",
        ),
        ("exec sleep 600", "fail", "hangs"),
    ],
)
def test_a_sites_nccl_tests_are_run_and_judged_within_the_time_limit(
    write, tmp_path, program, status, words
):
    environment = with_programs(tmp_path, all_reduce_perf=program)
    file = write(f"{HERE}variables: {{PATH: '{tmp_path}/bin:/usr/bin:/bin'}}")
    flags = ("--only", "nccl.allreduce.node", "--time-limit", "2s")
    document = hpcdeploy_json("validate", file, *flags, env=environment, code=int(status == "fail"))
    assert words in finding(document, "nccl.allreduce.node", status)["message"]


FOUR = "nodes: {g: {hosts: 'g[1-4]', gpus: {model: h100-sxm, count: 8}}}\n"
HEALTHY = {
    "compute": 700,
    "memory": 2600,
    "transfer": 52,
    "multiplies": True,
    "copies": True,
    "under_load": "5, 0x0000000000000004",
}


@pytest.fixture
def judged(write, tmp_path, monkeypatch):
    """Judges evidence of four H100 hosts, in which GPU 3 of g2 has the given figures."""
    monkeypatch.setattr("hpcdeploy.checks.engine.survey.ask", None)

    def judged(*flags, extra="", code=1, **changed):
        hosts = [f"g{number}" for number in range(1, 5)]
        machine = {
            "os_id": "debian",
            "os_version": "12",
            "arch": "x86_64",
            "cpus": 8,
            "memory": 2**40,
        }
        machine |= {"user": "root", "login": "root", "cgroups_writable": True}

        def job(host):
            records = [
                {"index": i, **HEALTHY, **(changed if (host, i) == ("g2", 3) else {})}
                for i in range(8)
            ]
            return {
                "hosts": [host],
                "ranks": [{"host": host, "out": list(map(json.dumps, records)), "end": "0"}],
            }

        pieces = {
            "host": {host: {"value": machine} for host in hosts},
            "gpu.state": {
                host: {"value": {"code": 0, "out": smi_xml(), "err": ""}} for host in hosts
            },
            "gpu.load": {"jobs": list(map(job, hosts)), "taken": {}},
        }
        record = {
            "format": 1,
            "cluster": "test",
            "level": "full",
            "only": ["gpu"],
            "user": None,
            "hosts": hosts,
        }
        (tmp_path / "saved").write_text(json.dumps({**record, "pieces": pieces}))
        saved = ("--from-evidence", tmp_path / "saved")
        return command("validate", write(FOUR + extra), *saved, *flags, code=code)

    return judged


def test_evidence_that_lacks_something_gives_a_skip_and_no_pass(judged):
    document = judged(code=0)
    assert checks(document, "skip").keys() == {
        "gpu.driver",
        "gpu.nvlink",
        "gpu.nvlink.errors",
        "gpu.xid",
        "gpu.acs",
        "gpu.iommu",
    }
    assert finding(document, "gpu.memory.bandwidth", "pass")["by_host"] == {
        f"g{n}": 2600 for n in range(1, 5)
    }


@pytest.mark.parametrize(
    ("changed", "status", "ids"),
    [
        ({"compute": 580}, "warn", ["gpu.compute"]),
        ({"compute": 300, "memory": 1000}, "fail", ["gpu.compute", "gpu.memory.bandwidth"]),
        (
            {"multiplies": False, "under_load": "5, 0x0000000000000048"},
            "fail",
            ["gpu.compute", "gpu.throttle.load"],
        ),
        ({"transfer": 8, "under_load": "2, 0x0"}, "fail", ["gpu.transfer", "gpu.pcie.load"]),
    ],
)
def test_one_gpu_is_judged_against_the_catalogue_and_its_siblings(judged, changed, status, ids):
    document = judged(code=int(status == "fail"), **changed)
    assert checks(document, status) == {check: ["g2"] for check in ids}
    assert all("GPU 3" in finding(document, check, status)["message"] for check in ids)


def test_evidence_is_judged_by_the_file_as_it_is_now(judged):
    document = judged("--only", "gpu.compute", extra="checks: {gpu.compute: {min: 750 TFLOPS}}")
    assert checks(document, "fail") == {"gpu.compute": ["g1", "g2", "g3", "g4"]}


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--drain"], "usage"),
        (["--level", "full"], "usage"),
        (["--only", "gpus"], "usage"),
        (["--html", "/proc/none/report.html"], "output"),
    ],
)
def test_flags_that_cannot_work_are_refused_at_once(judged, flags, code):
    assert problem(judged(*flags, code=2), code)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:-20], "Invalid JSON"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade hpcdeploy"),
        (lambda text: text.replace('"test"', '"other"'), "of the cluster 'other'"),
        (lambda text: text.replace('"cpus": 8', '"cpus": "many"'), "valid integer"),
    ],
)
def test_damaged_evidence_is_refused_with_the_cause(judged, tmp_path, change, words):
    judged(code=0)
    saved = tmp_path / "saved"
    saved.write_text(change(saved.read_text()))
    document = command("validate", tmp_path / "cluster.yaml", "--from-evidence", saved, code=2)
    assert words in str(document["problems"])


def test_a_report_never_replaces_the_cluster_file(write):
    file = write(HERE)
    assert problem(hpcdeploy_json("validate", file, "--junit", file, code=2), "output")
    assert HERE in file.read_text()
