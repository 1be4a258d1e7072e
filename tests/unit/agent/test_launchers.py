"""Which commands get one process for each node, and why a job died."""

import shlex

import pytest

from hpcdeploy.agent.jobs import launchers
from hpcdeploy.agent.schedulers.slurm_causes import cause_of
from hpcdeploy.agent.users import arguments


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("torchrun a.py", "PET_NNODES=2 PET_NPROC_PER_NODE=4"),
        ("env A=1 python3 -m torch.distributed.run a.py", "PET_NNODES=2"),
        ("accelerate launch a.py", "--num_processes=8"),
        ("deepspeed a.py", "--no_ssh"),
        ("vllm serve model", "--nnodes=2"),
    ],
)
def test_a_launcher_is_told_where_the_ranks_meet(line, told):
    lines, flags = launchers.rendezvous(launchers.find(line.split()), line.split(), 2, 4)
    assert told in " ".join([*lines, *flags])


def test_a_plain_script_is_no_launcher_and_a_users_own_flag_stays():
    assert launchers.find(["python", "torchrun"]) is None
    command = ["accelerate", "launch", "--num-processes=3"]
    assert (
        "--num_processes=8" not in launchers.rendezvous(launchers.find(command), command, 2, 4)[1]
    )


@pytest.mark.parametrize(
    ("state", "cause"),
    [("OUT_OF_MEMORY", "memory"), ("NODE_FAIL", "node"), ("PREEMPTED", "preempted")],
)
def test_causes_that_the_lab_cannot_make(state, cause):
    assert cause_of({"JobState": state, "NodeList": "n1"}).cause == cause


def test_a_flag_may_stand_before_the_job():
    given = arguments.read(["job", "logs", "-f", "13"])
    assert (given.id, given.follow) == ("13", True)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("bash run.sh", "torchrun"),
        ("bash -eo pipefail outer.sh", "torchrun"),
        ("./run.sh", "torchrun"),
        ("sh -ec 'cd x && A=1 torchrun a.py | tee log'", "torchrun"),
        ("uv run --with deepspeed torchrun a.py", "torchrun"),
        ("python -u -X dev -m torch.distributed.run a.py", "torchrun"),
        ("conda run -n e accelerate launch a.py", "accelerate"),
        ("uv run --with deepspeed python a.py torchrun", None),
        ("python a.py -m torch.distributed.run", None),
        ("sh -c 'echo torchrun; pip install deepspeed # torchrun'", None),
        ("bash absent.sh", None),
        ("bash", None),
    ],
)
def test_a_launcher_is_found_behind_wrappers_and_in_scripts(line, name, tmp_path, monkeypatch):
    (tmp_path / "run.sh").write_text("#!/bin/bash\nif true; then exec \\\n torchrun a.py; fi\n")
    (tmp_path / "outer.sh").write_text("echo 'it is\nlong'\nbash run.sh\n")
    monkeypatch.chdir(tmp_path)
    found = launchers.find(shlex.split(line))
    assert (found and found.name) == name
