"""The GPU checks on this machine's own GPUs.

They use the Python that GPU_PYTHON names, or else this one. It must have CUDA PyTorch, and
transformers. All raw output is saved in the folder that GPU_OUTPUT names, and a failure stops no
other test. The time limits add up to less than eight minutes.
"""

import json
import shutil
import sys

import pytest

from tests.gpu.recording import OUTPUT, PYTHON, saved
from tests.loads import TINY_MODEL
from tests.support import ROOT, checks, finding, run

pytestmark = pytest.mark.gpu

FILE = """\
version: 1
name: gpus
connection: local
become: false
nodes: {{here: {{hosts: localhost, gpus: {{model: "{model}", count: {count}}}}}}}
nvidia: {{driver: "{driver}"}}
"""
RECORDINGS = ["-q -x", "-q", "-L", "nvlink -s", "nvlink -e", "topo -m"]


def saved_json(name, seconds, *arguments, code=0):
    done = saved(name, seconds, sys.executable, "-m", "hpcdeploy", *arguments, "--json")
    assert done.returncode == code, f"See {OUTPUT / name}.*\n{done.stdout[-3000:]}{done.stderr}"
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def facts():
    if not shutil.which("nvidia-smi"):
        pytest.fail(
            "These tests need an NVIDIA GPU, and this machine has no nvidia-smi.", pytrace=False
        )
    query = ("--query-gpu=name,driver_version", "--format=csv,noheader")
    rows = run("nvidia-smi", *query).stdout.splitlines()
    model, driver = rows[0].split(", ")
    return {"model": model, "count": len(rows), "driver": driver}


@pytest.fixture
def validate(facts, tmp_path):
    def validate(name, seconds, *flags, extra="", code=0, **changed):
        file = tmp_path / "cluster.yaml"
        file.write_text(FILE.format(**facts | changed) + extra)
        keep = ("--save-evidence", OUTPUT / f"{name}.evidence.json")
        return saved_json(
            name, seconds, "validate", file, "--python", PYTHON, *keep, *flags, code=code
        )

    return validate


def test_nvidia_smi_is_recorded(facts):
    codes = {
        form: saved(f"nvidia-smi{form.replace(' ', '')}", 5, "nvidia-smi", *form.split()).returncode
        for form in RECORDINGS
    }
    assert codes["-q -x"] == 0


def test_healthy_gpus_pass_under_load(validate, facts):
    document = validate("loads", 150, "--level", "full", "--only", "gpu,nccl,host.memory")
    assert checks(document, "pass").keys() >= {"gpu.count", "gpu.model", "gpu.driver"}
    measured = {check["id"]: check["measured"] for check in document["checks"]}
    loads = ["gpu.compute", "gpu.memory.bandwidth", "gpu.transfer"]
    loads += ["nccl.allreduce.node"] if facts["count"] > 1 else []
    assert all(measured[check] > 0 for check in loads)


def test_the_all_reduce_starts_nccl_even_on_one_gpu(facts):
    rank = ["RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29517"]
    log = ["NCCL_DEBUG=INFO", f"NCCL_DEBUG_FILE={OUTPUT}/nccl.log"]
    source = (ROOT / "hpcdeploy/agent/loads/allreduce.py").read_text()
    done = saved("allreduce", 30, "env", *rank, *log, PYTHON, "-c", source, "nccl", 10, 2**20)
    assert json.loads(done.stdout.splitlines()[-1])["wrong"] == 0


def test_a_missing_gpu_and_another_driver_fail(validate, facts):
    changed = {"count": facts["count"] + 1, "driver": "999"}
    wrong = validate("wrong-file", 20, "--only", "gpu", code=1, **changed)
    assert checks(wrong, "fail").keys() == {"gpu.count", "gpu.driver"}
    assert "999" in finding(wrong, "gpu.driver")["message"]


def test_a_short_burn_in_passes(validate):
    only = "gpu.burn,gpu.counters,host.burn"
    document = validate("burn-in", 140, "--level", "burn-in", "--for", "1m", "--only", only)
    assert checks(document, "pass").keys() >= set(only.split(","))


def test_fit_times_a_model_as_a_cuda_graph(facts, tmp_path):
    made = saved("model", 30, PYTHON, "-c", TINY_MODEL, tmp_path / "model")
    assert made.returncode == 0, made.stderr
    # An environment whose Python is the one under test.
    (tmp_path / "env/bin").mkdir(parents=True)
    (tmp_path / "env/bin/python").write_text(f'#!/bin/sh\nexec {PYTHON} "$@"\n')
    (tmp_path / "env/bin/python").chmod(0o755)
    (tmp_path / "activate").mkdir()
    (tmp_path / "activate/llm").write_text(f"export CONDA_PREFIX={tmp_path}/env\n")
    environment = "environments: {llm: {packages: [pytorch], pip: [transformers]}}\n"
    file = tmp_path / "cluster.yaml"
    file.write_text(f"{FILE.format(**facts)}software: {{prefix: {tmp_path}}}\n{environment}")
    flags = ("--measure", "--cluster", file, "--context", 128, "--batch", 4)
    document = saved_json("fit", 60, "fit", tmp_path / "model", *flags)
    assert [row["batch"] for row in document["measured"]["batches"]] == [1, 2, 4]
    assert not any("CUDA graph" in problem["message"] for problem in document["problems"])
