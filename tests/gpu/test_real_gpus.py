"""The GPU checks on this machine's own GPUs.

They use the Python that GPU_PYTHON names, or else this one. It must have CUDA PyTorch.
"""

import os
import shutil
import sys

import pytest

from tests.support import checks, finding, hpcdeploy_json, run

pytestmark = pytest.mark.gpu

FILE = """\
version: 1
name: gpus
connection: local
become: false
nodes: {{here: {{hosts: localhost, gpus: {{model: "{model}", count: {count}}}}}}}
nvidia: {{driver: "{driver}"}}
"""
PYTHON = os.environ.get("GPU_PYTHON", sys.executable)


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    if not shutil.which("nvidia-smi"):
        pytest.fail(
            "These tests need an NVIDIA GPU, and this machine has no nvidia-smi.", pytrace=False
        )
    rows = run(
        "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
    ).stdout.splitlines()
    model, driver = rows[0].split(", ")
    facts = {"model": model, "count": len(rows), "driver": driver}
    file = tmp_path_factory.mktemp("gpus") / "cluster.yaml"

    def validate(*flags, extra="", code=0, **changed):
        file.write_text(FILE.format(**facts | changed) + extra)
        return hpcdeploy_json("validate", file, "--python", PYTHON, *flags, code=code)

    validate.count = len(rows)
    return validate


def test_healthy_gpus_pass_under_load(here):
    document = here("--level", "full", "--only", "gpu,nccl")
    assert checks(document, "pass").keys() >= {
        "gpu.count",
        "gpu.model",
        "gpu.driver",
        "gpu.throttle",
        "gpu.pcie",
    }
    measured = {check["id"]: check["measured"] for check in document["checks"]}
    loads = [
        "gpu.compute",
        "gpu.memory.bandwidth",
        "gpu.transfer",
        *["nccl.allreduce.node"] * (here.count > 1),
    ]
    assert all(measured[check] > 0 for check in loads)


def test_a_missing_gpu_another_driver_and_a_floor_out_of_reach_fail(here):
    wrong = here("--only", "gpu", count=here.count + 1, driver="999", code=1)
    assert checks(wrong, "fail").keys() == {"gpu.count", "gpu.driver"}
    slow = here("--only", "gpu.compute", extra="checks: {gpu.compute: {min: 100000}}", code=1)
    assert "under the floor" in finding(slow, "gpu.compute")["message"]


def test_a_short_burn_in_passes(here):
    document = here("--level", "burn-in", "--for", "1m", "--only", "gpu.burn,gpu.counters")
    assert checks(document, "pass").keys() >= {"gpu.burn", "gpu.counters"}
