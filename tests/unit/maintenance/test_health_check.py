"""The programs that Slurm runs on a node, as they are installed, with stand-ins for their tools."""

import re
import shutil

import pytest

from hpcdeploy.agent.healing import examiner, observations, record, reports
from hpcdeploy.agent.healing.observations import NodeReport
from hpcdeploy.agent.healing.questions import Settle
from hpcdeploy.agent.healing.record import Fault, Load
from hpcdeploy.agent.healing.rules import Place
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.components import desired_state
from hpcdeploy.remote.transport import Query
from tests.standins import nvlinks, smi_program, smi_xml, write_programs
from tests.support import run

NODE = """
os: debian-12
nodes: {g: {hosts: g1, roles: [controller, compute], gpus: {model: h100-sxm, count: 8}}}
checks: {gpu.driver: {skip: there is no CUDA here}}
"""
XID = "[ 5.000000] NVRM: Xid (PCI:0000:17:00): 79, GPU has fallen off the bus."


def installed(cluster, name, folder):
    """With the places that it writes to moved into the folder, and less patience."""
    parts = desired_state(cluster, {}, [cluster.hosts["g1"]])
    (file,) = [r for part in parts for r in part.resources if r.name == f"/etc/slurm/{name}"]
    text = re.sub(r"/run/hpcdeploy|/var/lib/hpcdeploy", f"{folder}/own", file.content.decode())
    (folder / name).write_text(text.replace("_QUICK = 1.0", "_QUICK = 0.2"))
    return folder / name


class Node:
    def __init__(self, cluster, folder):
        self._folder = folder
        self._program = installed(cluster, "health-check", folder)
        self._log = folder / "log"
        self.has(gpus=smi_xml(), log="")
        write_programs(
            folder,
            sinfo=f'echo sinfo >> {self._log}; case "$*" in *Extra*) echo "g1|(null)";; '
            '*) echo "g1|p|mixed|1|1||none";; esac',
            scontrol=f'echo "$*" >> {self._log}',
            **{"systemd-run": ""},
        )

    def has(self, gpus, log):
        slow = f"echo nvidia-smi >> {self._log}; sleep 0.3\n"
        smi = slow + smi_program(gpus, nvlinks(*[18] * 8))
        write_programs(self._folder, dmesg=f"echo '{log}'", **{"nvidia-smi": smi})

    def check(self, *occasion, code=0, **variables):
        """Gives the commands that it ran."""
        self._log.write_text("")
        variables |= {"PATH": f"{self._folder}:/usr/bin:/bin", "SLURMD_NODENAME": "g1"}
        run("python3", "-IS", self._program, *occasion, env=variables, code=code)
        return self._log.read_text()


@pytest.fixture
def node(load, tmp_path):
    node = Node(load(f"{NODE}scheduler: {{}}"), tmp_path)
    assert '"passed":[' in node.check()
    return node


def test_around_a_job_a_good_node_asks_neither_slurm_nor_a_slow_nvidia_smi(node):
    assert node.check("before-job") + node.check("after-job") == ""


def test_a_new_xid_refuses_the_next_job_and_every_later_one(node):
    node.has(gpus=smi_xml(), log=XID)
    assert "State=DRAIN Reason=gpu.xid (hpcdeploy): Xid 79" in node.check("before-job", code=1)
    node.check("before-job", code=1)
    node.check("accept")
    node.check("before-job")


def test_a_fault_that_cannot_be_looked_at_again_still_refuses_jobs(node, tmp_path):
    node.has(gpus=smi_xml(), log=XID)
    node.check()
    write_programs(tmp_path, dmesg="echo 'Operation not permitted' >&2; exit 1")
    node.check("before-job", code=1)


def test_after_a_job_that_failed_the_gpus_are_looked_at_anew(node):
    node.has(gpus=smi_xml(lanes=4), log="")
    commands = node.check("after-job", SLURM_JOB_EXIT_CODE="256")
    assert ("GPU 7: the link is x4" in commands, "DRAIN" in commands) == (True, False)


@pytest.mark.parametrize("foreign", ["", '{"rack": 4}'])
def test_a_report_leaves_what_the_site_keeps_in_the_field(foreign, tmp_path):
    fault = Fault("site.odd", "It's | $HOME hpcdeploy: é")
    report = NodeReport(1.5, "b", "k", ("a",), (fault,), had={"a": "1"}, load=Load(1, "h"))
    extra = reports.Extra(foreign, report, "reboot")
    write_programs(tmp_path, scontrol='printf "n1|%s" "${3#Extra=}"')
    script = reports.writing("n1", extra).script
    listed = run("/bin/sh", "-c", script, env={"PATH": str(tmp_path)}).stdout
    assert reports.read(listed) == {"n1": extra}


def test_a_report_of_an_earlier_release_is_none():
    assert reports.read("n1|rack 4 hpcdeploy:fails gpu.ecc Bad.") == {"n1": reports.Extra("rack 4")}


GPU = '{"index": 0, "compute": 600.04, "memory": 2500, "multiplies": true, "copies": false}\n'


@pytest.mark.parametrize(
    ("answer", "compute", "wrong", "untested"),
    [
        (Output(1, GPU, "CUDA error: launch failure"), [600.0], [0], "at GPU 1, CUDA error"),
        (Output(1, "", "ModuleNotFoundError: torch"), None, [], "ModuleNotFoundError"),
        (Output(0, "", ""), None, [], "at GPU 0, PyTorch does not see it"),
        (TimeoutError("no answer in 240 s"), None, [], "no answer"),
    ],
)
def test_a_load_that_did_not_reach_every_gpu_says_so(answer, compute, wrong, untested):
    load = examiner.read_load(examiner.LoadTest(Run(""), 2, "h100"), answer, 0)
    assert (load.figures.get("compute"), load.wrong) == (compute, wrong)
    assert load.untested.startswith(untested)


@pytest.mark.parametrize(
    ("system", "flags"),
    [
        ("ubuntu-22.04", "Alloc"),
        ("debian-12", "Alloc,DeferBatch"),
        ("debian-13", "Alloc,DeferBatch,ForceRequeueOnFail"),
    ],
)
def test_no_script_starts_before_every_prolog_has_ended(load, tmp_path, system, flags):
    cluster = load(f"{NODE.replace('debian-12', system)}scheduler: {{}}")
    text = installed(cluster, "slurm.conf", tmp_path).read_text()
    assert f"PrologFlags={flags}\n" in text.replace(",Contain", "")


def test_a_site_keeps_its_own_health_check_and_a_timer_runs_ours(load, tmp_path):
    cluster = load(f"{NODE}scheduler: {{settings: {{HealthCheckProgram: /usr/sbin/nhc}}}}")
    names = {
        r.name for p in desired_state(cluster, {}, cluster.hosts.values()) for r in p.resources
    }
    assert "hpcdeploy-health-check.timer" in names
    assert "health-check" not in installed(cluster, "slurm.conf", tmp_path).read_text()


def test_the_sites_own_epilogs_still_run_and_their_failure_counts(load, tmp_path):
    folder = tmp_path / "my $hooks"
    write_programs(folder, a="echo one; exit 3", b="echo two")
    cluster = load(f"{NODE}scheduler: {{settings: {{epilog: '{folder}/*'}}}}")
    assert "epilog=" not in installed(cluster, "slurm.conf", tmp_path).read_text()
    hook = installed(cluster, "job-epilog", tmp_path)
    assert run("sh", "-e", hook, code=3).stdout == "two\none\n"


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_a_boot_removes_what_slurmd_kept_of_its_jobs(load, tmp_path):
    cluster = load(f"{NODE}scheduler: {{settings: {{SlurmdSpoolDir: '{tmp_path}/g1'}}}}")
    parts = desired_state(cluster, {}, [cluster.hosts["g1"]])
    (file,) = [r for part in parts for r in part.resources if "tmpfiles.d" in r.name]
    spool = tmp_path / "g1"
    for name in ("cred_state", "stepd.slurm.pmix.4.1", "pmix.4.1/a", "conf-cache/slurm.conf"):
        (spool / name).parent.mkdir(parents=True, exist_ok=True)
        (spool / name).touch()
    for flags, left in (((), 4), (("--boot",), 1)):
        run("systemd-tmpfiles", "--remove", *flags, "-", input=file.content.decode())
        assert len(list(spool.iterdir())) == left
    assert (spool / "conf-cache/slurm.conf").exists()


def test_every_observation_travels_to_a_real_python_and_is_recorded(tmp_path):
    write_programs(tmp_path, sinfo='echo "g1|p|idle|1|1||none"', scontrol="")
    told = (
        observations.Named("g1"),
        observations.Claimed("g1", "apply"),
        observations.Released("g1", "apply"),
        observations.ResumeAsked("g1", 0),
        observations.Checked("g1", 0, failed=(Fault("gpu.ecc", "Bad."),)),
        observations.HoldAsked("g1", "fan"),
    )
    question = Settle(Place("slurm", str(tmp_path), f"{tmp_path}/lock"), told, "ada")
    program = Query("g1", [question]).program.decode()
    run("python3", "-IS", "-", input=program, env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    stored = record.loads((tmp_path / "nodes.json").read_text())["g1"]
    assert (list(stored.faults), stored.shown) == (["gpu.ecc"], "fan")
