"""Idle GPU hours are shown where Slurm's record is true, and explained elsewhere."""

import os

import pytest

from hpcdeploy.agent.schedulers.slurm_listing import MARK
from hpcdeploy.agent.schedulers.slurm_usage import ReadUsage
from hpcdeploy.operations.usage import why_not_measured

ROWS = """\
1|ada|vision|p|7200|cpu=8,gres/gpu=4||
1.0||vision||7200|cpu=8|gres/gpuutil=100|
2|ada|vision|p|3600|cpu=1,gres/gpu=1||
2.0||vision||3600|cpu=1|gres/gpuutil=50|
3|ada|vision|p|3600|cpu=1,gres/gpu=2||
"""


@pytest.mark.parametrize(
    ("version", "idle", "unmeasured"),
    [("slurm-wlm 24.11.5", 6.5, 2), ("slurm 24.05.0", 0.5, 10), ("slurm-wlm 23.11.4", 0.5, 10)],
)
def test_a_record_of_the_last_gpu_alone_is_not_taken_for_all(
    version, idle, unmeasured, tmp_path, monkeypatch
):
    (tmp_path / "rows").write_text(ROWS.replace("|", MARK))
    script = f'#!/bin/sh\n[ "$1" = --version ] && echo {version} || cat {tmp_path}/rows\n'
    (tmp_path / "sacct").write_text(script)
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (found,) = ReadUsage(0, "user").answer()
    assert tuple(vars(found).values()) == ("ada", 3, 11, 18, idle, unmeasured)


@pytest.mark.parametrize(("nvml", "words"), [("false", "nvml: true"), ("true", "24.05.1")])
def test_a_missing_figure_is_explained(nvml, words, load):
    text = f"""
        os: debian-13
        nodes: {{g: {{hosts: g1, roles: [controller, compute], gpus: {{model: h100-sxm}}}}}}
        scheduler: {{nvml: {nvml}}}
    """
    assert words in why_not_measured(load(text), 2).remedy
