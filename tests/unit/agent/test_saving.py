"""Who gets the signal to save, how long they have, and what starts after what."""

import os
import subprocess
import sys

import pytest

from hpcdeploy.agent.jobs import errors
from hpcdeploy.agent.schedulers.interface import Cause
from hpcdeploy.agent.watch import channel, restarting
from hpcdeploy.agent.watch.processes import Family
from hpcdeploy.schedulers.slurm import conf
from tests.standins import write_programs
from tests.support import problem, run
from tests.unit.agent.test_submit import SITE, directives

# A launcher with no handler, its rank, and the rank's worker, which inherits the handler.
FAMILY = """
import os, signal, sys
if not os.fork():
    signal.signal(signal.SIGUSR1, print)
    if worker := os.fork():
        print(os.getpid(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def command(request):
    return request.getfixturevalue("user")


def test_the_signal_goes_to_a_rank_and_not_to_its_launcher_or_its_workers():
    job = f"9{os.getpid()}"
    variables = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FAMILY], env=variables, **pipes) as launcher:
        rank = int(launcher.stdout.readline())
        family = Family(job)
        assert (len(family.members), [process.pid for process in family.savers()]) == (3, [rank])
        assert not Family(f"{job}1").members


def test_an_error_while_saving_is_told_with_the_restart():
    cause = Cause("time", "because its time is up", "")
    assert restarting.after_saving(cause, 0) == restarting.after_saving(cause, None) == cause
    found = restarting.after_saving(cause, 1)
    assert (found.cause, "may not have saved" in found.because) == ("time", True)


def raised(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1', "    save()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


ENDED = "hpcdeploy: rank {} on n1 ended with exit code {}.\n"
PEER_LEFT = raised("RuntimeError: Connection closed by peer", "[rank1]: ") + ENDED.format(1, 1)


@pytest.mark.parametrize(
    ("log", "is_own"),
    [
        (raised("NameError: name 'model' is not defined") + ENDED.format(0, 1), True),
        (raised("OSError: Disk quota exceeded", "[rank0]: ") + PEER_LEFT, True),
        (ENDED.format(0, 139), True),
        ("saved\n" + ENDED.format(0, 99), False),
        ("saved\n" + PEER_LEFT, False),
        (raised("KeyboardInterrupt") + ENDED.format(0, 130), False),
        ("terminate called without an active exception\n" + ENDED.format(0, 134), False),
    ],
)
def test_an_exception_while_saving_is_the_programs_own_and_an_exit_code_is_not(log, is_own):
    assert errors.is_the_programs(1, log) == is_own


def test_long_messages_of_two_hosts_survive_being_mixed_line_by_line(tmp_path):
    messages = {host: {"text": f"{host} \n é" * 500} for host in ("a", "b")}
    lines = [channel.lines_of(*pair).splitlines(keepends=True) for pair in messages.items()]
    mixed = [line for pair in zip(*lines, strict=True) for line in (*pair, b"a prolog's line\n")]
    assert max(map(len, mixed)) < 1024
    (tmp_path / "stream").write_bytes(b"".join(mixed))
    with open(tmp_path / "stream", "rb") as stream:
        assert dict(channel.Receiver(stream).receive(1)) == messages


@pytest.mark.parametrize(
    ("flags", "notice", "grace"),
    [
        ("--requeue --time 2m", 50, 25),
        ("--requeue --time 12h", 175, 150),
        ("--requeue --time 12h --grace 10m", 625, 600),
        ("--time 12h --grace 10m", 625, 600),
    ],
)
def test_a_job_is_told_in_time_for_its_grace(command, flags, notice, grace):
    script = command(SITE)(f"submit --env torch {flags} --dry-run -- true")
    assert f"--signal=B:USR1@{notice}" in directives(script)
    assert f"watch --grace {grace} " in script


@pytest.mark.parametrize(
    ("kind", "flags", "said"),
    [
        ("slurm", "--time 10m --grace 9m", "--time 11m or more"),
        ("slurm", "--time 1m --requeue", "--time 2m or more"),
        ("slurm", "--grace unlimited", "shorter --grace"),
        ("gridengine", "--grace 1m", "Leave it out"),
    ],
)
def test_a_grace_that_cannot_be_given_is_refused(command, kind, flags, said):
    site = command(SITE.replace("kind: slurm", f"kind: {kind}"))
    assert (
        said
        in problem(site(f"submit --json --env torch {flags} -- true", code=2), "usage")["remedy"]
    )


def test_a_name_may_start_with_a_digit_where_the_scheduler_takes_that(command):
    line = "submit --env torch --name 7b-lora --dry-run"
    assert "--job-name=7b-lora" in directives(command(SITE)(f"{line} -- true"))
    grid = command(SITE.replace("kind: slurm", "kind: gridengine"))
    assert "digit" in problem(grid(f"{line} --json -- true", code=2), "usage")["message"]


def test_a_preempted_job_gets_its_signal_and_time_and_the_sites_own_flags_stay(load):
    text = SITE.replace("default: true", "default: true, preempt: requeue").replace(
        "train: {nodes: big,", "train: {nodes: [big, small], priority: 2,"
    )
    settings = "      settings: {SlurmctldParameters: 'enable_configless,cloud_dns'}"
    written = conf.files(load(text + settings))["slurm.conf"]
    assert "SlurmctldParameters=enable_configless,cloud_dns,preempt_send_user_signal\n" in written
    assert written.count("GraceTime=175") == 1


def test_the_ranks_meet_where_slurm_puts_rank_0(command, tmp_path):
    script = command(SITE)("submit --env torch --nodes 2 --gpus 6 --dry-run -- true")
    places = [f"rank {rank} big{3 if rank < 6 else 1}" for rank in (10, 6, 7, 0, 11, 2, 1)]
    write_programs(tmp_path, srun="".join(f"echo {place}\n" for place in places))
    start = script.partition("# This runs")[0] + 'echo "$MASTER_ADDR: ${hosts[*]}"'
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_NODELIST": "big[1,3]"}
    assert run("bash", "-c", start, env=variables).stdout == "big3: big3 big1\n"


def test_under_grid_engine_a_job_runs_only_after_one_that_ended_well(command, tmp_path):
    submit = command(SITE.replace("kind: slurm", "kind: gridengine"))
    (tmp_path / "hosts").write_text("localhost 1\n")

    def runs(job, flags, program):
        script = submit(f"submit --env torch {flags} --dry-run -- {program}")
        variables = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "JOB_ID": str(job)}
        variables |= {"PE_HOSTFILE": f"{tmp_path}/hosts", "SGE_TASK_LAST": "undefined"}
        return run("bash", "-c", script, env=variables, cwd=tmp_path, code=None)

    assert [runs(1, "", "true").returncode, runs(2, "", "false").returncode] == [0, 1]
    assert runs(3, "--after 1", "echo ran").stdout == "ran\n"
    refused = runs(4, "--after 2", "echo ran")
    assert (refused.stdout, "job 2 is not known to have ended well" in refused.stderr) == ("", True)
    assert runs(5, "--after 4", "echo ran").stdout == ""
