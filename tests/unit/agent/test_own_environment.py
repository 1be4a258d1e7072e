"""Jobs on a cluster that declares no environment, from the command line and from Python."""

import sys

import pytest

from hpcdeploy.agent.jobs.own_environment import runs_on
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.agent.schedulers.interface import Spent
from tests.support import problem, run

BARE = """
    connection: local
    become: false
    nodes: {here: {hosts: localhost, roles: [login, compute], gpus: {model: a10, count: 2}}}
"""
CLUSTER = """
    os: debian-13
    nodes:
      head: {hosts: head, roles: [controller, login]}
      new: {hosts: new1, cpus: 8, gpus: {model: b200, count: 8}}
      old: {hosts: old1, cpus: 8, gpus: {model: h100-sxm, count: 8}}
    storage: {home: {kind: external, path: SHARED}}
    scheduler: {kind: slurm, partitions: {new: {nodes: new, default: true}, old: {nodes: old}}}
"""
TORCH = """
import types
open("imports", "a").write("x")
_C = types.SimpleNamespace(_cuda_getArchFlags=lambda: "sm_80 sm_90")
"""
FROM_PYTHON = """
import hpcdeploy
first = hpcdeploy.submit(["sh", "-c", "echo $WORLD_SIZE; exit 3"], gpus=2, name="first")
ended = first.wait()
print(ended.ok, ended.exit_code, first.why().cause, hpcdeploy.job(first.id).logs().output[0])
second = hpcdeploy.submit("sleep 60", per_node=False)
print(second.status().state, second.cancel().state)
try:
    hpcdeploy.submit("true", nodes=9)
except hpcdeploy.BadInput as refusal:
    print(refusal.problems[0].code)
"""


def venv(folder, cuda=None):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "torch").mkdir()
    (packages / "torch/__init__.py").write_text(TORCH)
    (packages / "torch/version.py").write_text(f"cuda: 'str | None' = {cuda!r}\n")
    return {"VIRTUAL_ENV": str(folder), "PATH": f"{folder}/bin:/usr/bin:/bin"}


def warned(document):
    return {found["code"]: found["message"] for found in document["problems"]}


def test_ranks_run_in_the_active_venv_and_status_says_where(user, tmp_path):
    command = user(BARE)
    show = "import os, sys; os.write(1, f\"{os.environ['RANK']}:{sys.prefix} \".encode())"
    printed = command("submit --gpus 2 --wait -- python -c", show, **venv(tmp_path / "my env"))
    assert all(f"{rank}:{tmp_path}/my env " in printed for rank in (0, 1))
    status = command("job status 1 --json")
    assert (status["hosts"], status["restarts"]) == (["localhost"], 0)
    assert status["seconds"] >= 0


def test_a_pytorch_with_no_kernels_for_the_partition_is_named_and_imported_once(user, tmp_path):
    command = user(CLUSTER.replace("SHARED", str(tmp_path)))
    active = venv(tmp_path / "venv", cuda="12.4")
    line = "submit --json --dry-run --gpus 8 --partition {} -- torchrun train.py"
    found = warned(command(line.format("new"), **active))
    assert "no kernels for b200 (10.0), only sm_80 sm_90" in found["no-kernels"]
    assert "no-kernels" not in warned(command(line.format("old"), **active))
    assert (tmp_path / "imports").read_text() == "x"


def test_uv_runs_environment_is_checked_though_it_is_not_active(user, tmp_path):
    command = user(CLUSTER.replace("SHARED", "/shared"))
    (tmp_path / "pyproject.toml").touch()
    line = "submit --json --dry-run --gpus 1 -- uv run train.py"
    assert "no-environment" in warned(command(line))
    venv(tmp_path / ".venv")
    found = warned(command(line))
    assert f"{tmp_path}/.venv is not on shared storage" in found["environment-not-shared"]
    assert "built for the CPU" in found["no-kernels"]


def test_mpi_needs_an_mpiexec_of_ones_own(user, tmp_path):
    command = user(CLUSTER.replace("SHARED", str(tmp_path)))
    (tmp_path / "mpiexec").write_text("#!/bin/sh\necho HYDRA build details\n")
    (tmp_path / "mpiexec").chmod(0o755)
    line = "submit --json --dry-run --mpi -- true"
    assert "pmi2" in command(line, PATH=f"{tmp_path}:/usr/bin:/bin")["script"]
    (tmp_path / "mpiexec").write_text("#!/bin/sh\nexit 127\n")
    refused = command(line, PATH=f"{tmp_path}:/usr/bin:/bin", code=2)
    assert "your environment has neither" in problem(refused, "usage")["message"]


@pytest.mark.parametrize(
    ("kernels", "gpu", "runs"),
    [
        ("sm_80", "8.9", True),
        ("sm_86", "8.0", False),
        ("sm_90", "10.0", False),
        ("sm_90 compute_90", "10.0", True),
        ("sm_100a compute_100a", "10.3", False),
        ("sm_100f", "10.3", True),
        ("sm_75 sm_120 compute_120", "7.0", False),
    ],
)
def test_which_gpus_a_build_runs_on(kernels, gpu, runs):
    assert runs_on(kernels.split(), gpu) == runs


@pytest.mark.parametrize("source", ["the login host's module", "the package"])
def test_jobs_from_python(user, tmp_path, source):
    user(BARE)
    variables = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    variables["HPCDEPLOY_SITE"] = f"{tmp_path}/prefix/site.json"
    variables["CUDA_VISIBLE_DEVICES"] = f"a{tmp_path.name},b{tmp_path.name}"
    python = [sys.executable]
    if source != "the package":
        python.append("-S")
        variables["PYTHONPATH"] = f"{tmp_path}/prefix/python"
    printed = run(*python, "-c", FROM_PYTHON, cwd=tmp_path, env=variables).stdout
    assert printed.splitlines() == ["False 3 rank 2", "running ended", "no-fit"]


def test_a_script_says_which_environment_it_runs_in(user, tmp_path):
    script = user(BARE)("submit --json --dry-run -- printenv VIRTUAL_ENV", VIRTUAL_ENV="/a b")
    done = run("bash", "-c", script["script"], cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})
    assert done.stdout == "/a b\n"


def test_slurms_time_used_is_read_in_each_of_its_forms(monkeypatch):
    for used, seconds in {"1:02": 62, "3:01:02": 10862, "2-00:00:01": 172801}.items():
        monkeypatch.setattr(slurm, "squeue", lambda *_, used=used: [["gpu[1-2]", used, "3"]])
        assert slurm.Slurm().spent("7") == Spent(["gpu1", "gpu2"], seconds, 3)
