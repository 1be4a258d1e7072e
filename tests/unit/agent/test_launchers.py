"""Which commands get one process for each node, and why a job died."""

import pytest

from hpcdeploy.agent.jobs import launchers
from hpcdeploy.agent.schedulers.slurm_causes import cause_of
from hpcdeploy.agent.schedulers.slurm_usage import totals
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


def test_usage_counts_gpus_that_were_held_but_idle():
    lines = ["1|ada|vision|p|7200|cpu=8,gres/gpu=4|", "1.0||vision||7200|cpu=8|gres/gpuutil=100"]
    (found,) = totals([line.split("|") for line in lines], "user")
    assert tuple(vars(found).values()) == ("ada", 1, 8, 16, 6)
