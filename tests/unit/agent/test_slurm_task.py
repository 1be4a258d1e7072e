"""The shell that srun starts for each rank."""

import subprocess

import pytest

from hpcdeploy.agent.jobs import script


def task(rank, shell=script._SLURM_TASK):
    text = f"rank() {{ {rank}; }}\n{shell}\ntask"
    return subprocess.run(
        ["env", "--default-signal=INT", "bash", "-c", text], capture_output=True, text=True
    )


@pytest.mark.parametrize("code", [0, 3, 143])
def test_a_rank_that_ends_by_itself_keeps_its_exit_code(code):
    done = task(f"exit {code}")
    assert (done.returncode, f"exit code {code}" in done.stderr) == (code, code > 0)


def test_a_stopped_rank_gives_1_even_if_the_signal_reaches_its_shell_last():
    done = task("{ sleep 0.1; kill $$; } & kill $BASHPID")
    assert (done.returncode, "hpcdeploy" in done.stderr) == (1, False)


def test_in_a_cgroup_the_shell_passes_sigterm_on_and_waits_for_the_rank_to_save(tmp_path):
    """There Slurm signals only the process that it started."""
    (tmp_path / "cgroup").write_text("0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0\n")
    rank = (
        "trap 'sleep 0.2; echo saved; exit' TERM; kill $$; for _ in {1..200}; do sleep 0.05; done"
    )
    shell = script._SLURM_TASK.replace("/proc/self/cgroup", f"{tmp_path}/cgroup")
    assert task(rank, shell).stdout == "saved\n"


def test_a_rank_does_not_ignore_ctrl_c():
    assert task("exec sh -c 'kill -INT $$; echo alive'").returncode == 130
