"""The loads that need no PyTorch, run as hosts run them."""

import json
import os
import sys

import pytest

from hpcdeploy.agent.loads import burn_host
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.checks.engine.launch import program, read_job
from tests.support import run

GIB = 2**30


def test_the_burn_in_on_grace_leaves_the_gpus_memory_alone(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(f"MemAvailable:   {1600 * 2**20} kB\n")
    for number, (cpus, free) in enumerate([("0-71", 400), ("72-143", 400), *[("", 184)] * 4]):
        node = tmp_path / f"sys/devices/system/node/node{number}"
        node.mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
        rows = {"MemTotal": 480, "MemFree": free, "Inactive(file)": 10, "Inactive(anon)": 5}
        lines = (f"Node {number} {name}:  {size * 2**20} kB\n" for name, size in rows.items())
        (node / "meminfo").write_text("".join(lines))
    assert burn_host.free_bytes(tmp_path) == 820 * GIB


def test_the_burn_in_runs_on_every_cpu():
    done = run("sh", "-c", program("burn_host", 0.1, 0, python=sys.executable))
    record = json.loads(done.stdout)
    assert (record["cpus"], record["wrong"]) == (len(os.sched_getaffinity(0)), [])
    assert record["bytes"] >= record["cpus"] * burn_host.BLOCK


def test_the_burn_in_names_the_cpu_that_reads_back_other_data(monkeypatch, capfd):
    last, real = max(os.sched_getaffinity(0)), burn_host.hashlib.sha512

    def flipping(block):
        return real(block[1:] if os.sched_getaffinity(0) == {last} else block)

    monkeypatch.setattr(burn_host.hashlib, "sha512", flipping)
    burn_host.main(0.1, 0)
    assert json.loads(capfd.readouterr().out)["wrong"] == [last]


@pytest.mark.parametrize("sites_own", [{}, {"NCCL_DEBUG_FILE": "/dev/null"}])
def test_a_log_of_nccl_that_ends_inside_a_line_costs_no_record(sites_own):
    # As NCCL does: to its file, or else to standard output.
    rank = (
        "printf 'h NCCL INFO Bootstrap: Using eth%s:10.0.0.1\\nh NCCL IN' $LOCAL_RANK"
        ' >> "${NCCL_DEBUG_FILE:-/dev/stdout}"; echo "{\\"rank\\": $RANK}"'
    )
    job = {"hosts": ["h"], "here": "h", "per_host": 2, "seconds": 60, "command": rank}
    job |= {"keep": r"^\{|Using", "variables": sites_own}
    done = run("sh", "-c", program("ranks", json.dumps(job), python=sys.executable))
    launched = read_job(("h",), [Output(0, done.stdout, "")])
    assert launched.records() == [{"rank": 0}, {"rank": 1}]
    assert ["Using eth1" in "".join(rank.out) for rank in launched.ranks] == [False, True]
