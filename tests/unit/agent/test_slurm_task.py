"""The shell that srun starts for each rank."""

import subprocess

import pytest

from hpcdeploy.agent.jobs import script


def task(rank):
    text = f"rank() {{ {rank}; }}\n{script._SLURM_TASK}\ntask"
    return subprocess.run(["bash", "-c", text], capture_output=True, text=True)


@pytest.mark.parametrize("code", [0, 3, 143])
def test_a_rank_that_ends_by_itself_keeps_its_exit_code(code):
    done = task(f"exit {code}")
    assert (done.returncode, f"exit code {code}" in done.stderr) == (code, code > 0)


def test_a_stopped_rank_gives_1_even_if_the_signal_reaches_its_shell_last():
    done = task("{ sleep 0.1; kill $$; } & kill $BASHPID")
    assert (done.returncode, "hpcdeploy" in done.stderr) == (1, False)
