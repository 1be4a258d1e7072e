"""`submit` as `apply` ships it, with the site file that `apply` writes.

Jobs run only on this machine.
"""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcdeploy.agent.jobs.quoting import quoted
from hpcdeploy.agent.jobs.study import Search, Study, parameter
from hpcdeploy.agent.jobs.sweep import with_values
from hpcdeploy.remote.packer import pack
from tests.support import BIN, hpcdeploy, problem, run

SITE = """
    os: debian-12
    ssh: {network: mgmt}
    networks: {mgmt: {subnet: 10.0.0.0/24}, fast: {subnet: 10.1.0.0/24, kind: infiniband}}
    nodes:
      head: {hosts: head, roles: [controller, login], addresses: {mgmt: 10.0.0.1}}
      big:
        hosts: big[1-4]
        addresses: {mgmt: 10.0.0.10 + n, fast: 10.1.0.0 + n}
        cpus: {sockets: 2, cores: 30, threads: 2}
        gpus: {model: h100-sxm, count: 8}
      small: {hosts: small1, addresses: {mgmt: 10.0.0.20}, cpus: 2, gpus: {model: a10, count: 4}}
    environments:
      torch: {packages: [openmpi, optuna]}
      tf: {packages: [tensorflow, mpich], nodes: "big[2-4]"}
    scheduler:
      kind: slurm
      partitions:
        debug: {nodes: small, max_time: 30m, default: true}
        train: {nodes: big, max_time: 2-00:00:00}
"""
HERE = """
    connection: local
    become: false
    nodes: {here: {hosts: localhost, gpus: {model: a10, count: 2}}}
    environments: {torch: {packages: [python]}}
"""


def directives(script):
    return [
        line.split(" ", 1)[1]
        for line in script.splitlines()
        if line.startswith(("#SBATCH", "#$", "#PBS"))
    ]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (
            "slurm",
            "--job-name=train|--partition=train|--nodes=2|--ntasks-per-node=4|--cpus-per-task=14|--gres=gpu:4|"
            "--exclude=big1|--account=a|--time=1-01:00:00|--output=train-%j.log|--open-mode=append|-x",
        ),
        (
            "gridengine",
            "-N train|-q train@big2,train@big3,train@big4|-pe hpcdeploy 2|-l "
            "ncpus=56,gpu=4,h_rt=25:00:00|-A a|"
            "-j y -o train-$JOB_ID.log|-S /bin/bash -cwd -V -R y|-x",
        ),
        (
            "pbs",
            "-N train|-q train|-l select=1:ncpus=56:ngpus=4:ompthreads=14:vnode=big2+"
            "1:ncpus=56:ngpus=4:ompthreads=14:vnode=big3|"
            "-l place=scatter|"
            "-l walltime=25:00:00|-A a|-j oe -k oed -S /bin/bash -V|-x",
        ),
    ],
)
def test_a_job_goes_where_it_fits_with_whole_cores_for_each_gpu_and_the_fastest_network(
    user, kind, expected
):
    flags = "--env tf --nodes 2 --gpus 4 --time 25h --account a --directive=-x --dry-run"
    script = user(SITE.replace("kind: slurm", f"kind: {kind}"))(
        f"submit {flags} -- python -u work/train.py"
    )
    assert directives(script) == expected.split("|")
    assert ("show to 10.1.0.0/24" in script, "TF_CONFIG" in script) == (True, True)
    assert ("pmi2" in script) == (kind == "slurm")
    run("bash", "-n", input=script)


def test_a_host_with_fewer_cpus_than_gpus_still_runs_a_rank_on_each(user):
    lines = directives(user(SITE)("submit --env torch --gpus 4 --dry-run -- true"))
    assert {"--partition=debug", "--ntasks-per-node=4", "--overcommit"} <= set(lines)


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (
            "--env torch --nodes 5",
            "no-fit",
            "--partition debug --nodes 1; or --partition train --nodes 4.",
        ),
        (
            "--env tf --nodes 4 --gpus 9",
            "no-fit",
            "would fit: --partition train --nodes 3 --gpus 8.",
        ),
        (
            "--env torch --time 3d --gpus 8 --cpus 16",
            "no-fit",
            "--nodes 1 --gpus 8 --cpus 15 --time 2-00:00:00.",
        ),
        (
            "--env torch --partition debug --time 1h",
            "no-fit",
            "needs 01:00:00. What would fit: --partition train.",
        ),
        ("--env troch", "usage", "Did you mean 'torch'?"),
        ("--image torch", "usage", "has no image"),
        ("--image mine.sif", "usage", "no file mine.sif"),
        ("--env torch --image torch", "usage", "not allowed with"),
        ("--env torch --partition trian", "usage", "Did you mean 'train'?"),
        ("--env torch --time 30", "usage", "Give a unit"),
        ("--env torch --nodes 0", "usage", "1 or more"),
        ("--env torch --hosts big9", "usage", "No compute host is named big9"),
        ("--env torch --bind /data", "usage", "for an image"),
        ("--env torch stray", "usage", "no -- before it"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_with_a_remedy(user, flags, code, said):
    found = problem(user(SITE)(f"submit --json {flags} -- true", code=2), code)
    assert said in f"{found['message']} {found['remedy']}"


def test_gpus_that_the_file_leaves_out_are_left_to_a_scheduler_that_someone_else_configures(user):
    text = SITE.replace(", gpus: {model: a10, count: 4}", "")
    line = "submit --env torch --partition debug --gpus 2 --dry-run -- true"
    user(text)(line, code=2)
    script = user(f"{text}    manage: [environments]")(line)
    assert ("--gres=gpu:2" in directives(script), "--mpi" in script) == (True, False)


def test_the_full_command_takes_the_same_flags_and_says_when_there_is_no_site(user, tmp_path):
    line, variables = (
        "submit --env torch --dry-run -- a -- --json",
        {"HPCDEPLOY_SITE": f"{tmp_path}/prefix/site.json"},
    )
    assert "No such file" in hpcdeploy(*line.split(), env=variables, code=2).stderr
    script = user(SITE)(line)
    assert hpcdeploy(*line.split(), env=variables).stdout == script
    assert "exec a -- --json\n" in script


def test_what_runs_on_hosts_works_with_python_3_9(user, tmp_path):
    found = run(BIN / "uv", "python", "find", "--no-project", "3.9", code=None).stdout.strip()
    if not (python := found or next(Path.home().glob(".pyenv/versions/3.9*/bin/python"), None)):
        pytest.skip("there is no Python 3.9 here")
    user(HERE)
    done = run(
        python,
        "-IS",
        tmp_path / "prefix/bin/hpcdeploy",
        "submit",
        "--env=torch",
        "--wait",
        "--",
        "echo",
        "ran",
        cwd=tmp_path,
        env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)},
    )
    assert done.stdout == "ran\n"
    run(
        python,
        "-IS",
        "-",
        input=pack(
            *(f"hpcdeploy.agent.schedulers.settings.{m}" for m in ("qconf", "qmgr", "sacctmgr"))
        ),
    )


def test_ranks_run_on_this_machine_and_the_one_that_fails_gives_the_exit_code(user, tmp_path):
    command = user(HERE)
    show = 'echo "$RANK/$WORLD_SIZE $LOADED $MASTER_ADDR $1"'
    printed = command("submit --env torch --gpus 2 --wait -- sh -c", show, "sh", 'it\'s "$a"  b')
    assert sorted(printed.splitlines()) == [
        f'{rank}/2 torch localhost it\'s "$a"  b' for rank in (0, 1)
    ]
    fail = (
        "[ $RANK = 1 ] || { echo $$ > pid; exec sleep 600; }; until [ -s pid ]; do sleep 0.05; "
        "done; exit 3"
    )
    document = command("submit --env torch --gpus 2 --wait --json -- sh -c", fail, code=3)
    assert (document["ok"], document["exit_code"], document["job_id"]) == (False, 3, "2")
    assert "rank 1 on" in (tmp_path / document["log"]).read_text()
    assert not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text().strip()}")


def rank_variables(script, **given):
    """What the script's `rank` gives a command, as srun would start it."""
    function = script[script.index("rank() {") : script.index("\n}\n") + 3]
    given |= {"PATH": "/usr/bin:/bin", "WORLD_SIZE": "8", "MASTER_PORT": "20020"}
    printed = run("bash", "-c", f"{function}rank", env=given).stdout
    return dict(line.split("=", 1) for line in printed.splitlines())


def test_a_rank_on_the_second_node_has_torchruns_variables(user):
    script = user(SITE)("submit --env torch --nodes 2 --gpus 4 --dry-run -- env")
    found = rank_variables(script, SLURM_PROCID="6", SLURM_LOCALID="2")
    wanted = {"NODE_RANK": "1", "GROUP_RANK": "1", "GROUP_WORLD_SIZE": "2", "ROLE_RANK": "6"}
    assert wanted.items() <= found.items()
    assert found["TORCHELASTIC_RUN_ID"]


@pytest.mark.parametrize(
    ("conf", "interface"),
    [
        ("NCCL_DEBUG=WARN\r\nNCCL_SOCKET_IFNAME=^docker,lo\r\n", "^docker,lo"),
        ("# BEGIN hpcdeploy\nNCCL_SOCKET_IFNAME==eth0\n# END hpcdeploy\n", "=lo"),
    ],
)
def test_an_interface_in_nccls_file_stays_unless_apply_wrote_it(user, tmp_path, conf, interface):
    script = user(SITE)("submit --env torch --nodes 2 --gpus 4 --dry-run -- env")
    (tmp_path / "nccl.conf").write_text(conf)
    script = script.replace("/etc/nccl.conf", f"{tmp_path}/nccl.conf")
    found = rank_variables(script.replace("10.1.0.0/24", "127.0.0.0/8"), SLURM_PROCID="0")
    assert found["NCCL_SOCKET_IFNAME"] == interface


def test_the_full_command_leaves_nothing_of_its_own_in_a_job(user, tmp_path):
    user(HERE)
    variables = {"HPCDEPLOY_SITE": f"{tmp_path}/prefix/site.json", "HOME": str(tmp_path)}
    variables["PATH"] = "/usr/bin:/bin"
    words = ("submit", "--env", "torch", "--wait", "--", "env")
    printed = hpcdeploy(*words, env=variables, cwd=tmp_path).stdout
    assert ("LOADED=torch" in printed, "PYDANTIC" in printed) == (True, False)


def test_two_jobs_on_this_machine_get_different_gpus_and_can_be_cancelled(user, tmp_path):
    command, given = user(HERE), tmp_path / "given"
    given.touch()
    for _ in range(2):
        command(
            "submit --env torch --gpus 1 -- sh -c",
            "echo $CUDA_VISIBLE_DEVICES >> given; exec sleep 60",
        )
    deadline = time.monotonic() + 30
    while len(given.read_text().split()) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [command(f"job cancel {job} --json")["exit_code"] for job in (1, 2)] == [143, 143]
    assert sorted(name[0] for name in given.read_text().split()) == ["a", "b"]
    command("job status 3", code=2)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.binary(max_size=12).filter(lambda word: b"\0" not in word).map(os.fsdecode)
        | st.text("'\"$\\\n#{x} "),
        min_size=1,
    )
)
def test_any_argument_stays_on_one_line_and_survives_the_way_to_a_rank(words):
    line = " ".join(map(quoted, words))
    script = f"rank() {{ printf '%s\\0' {line}; }}; bash -c \"$(declare -f rank); rank\""
    assert line.isprintable()
    printed = subprocess.run(
        ["bash"], input=script.encode(), capture_output=True, check=True
    ).stdout
    assert printed.split(b"\0")[:-1] == [os.fsencode(word) for word in words]


def test_a_sweep_fills_in_its_parameters_and_leaves_other_braces():
    search = Search(
        ["run", "--lr={lr}x", '{"a": {other}}', "{trial}", ""],
        [parameter("lr=log:1e-4:1")],
        "loss",
        False,
        None,
    )
    script = f"TRIAL=7 TRIAL_lr='a b'; printf '[%s]' {' '.join(with_values(search))}"
    assert run("bash", "-c", script).stdout == '[run][--lr=a bx][{"a": {other}}][7][]'


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--env torch --param x=log:0:1", "above 0"),
        ("--env torch --param x=int:1.5:3", "not a range of numbers"),
        ("--env torch --param x=1,2", "NAME=choice:A,B"),
        ("--env torch --param x=int:1:3 --param y=int:1:3", "does not use the parameter y"),
        ("--env tf --param x=int:1:3", "needs Optuna"),
        ("--env torch --param x=int:1:3 --study prefix", "is no study"),
        ("--env torch --param x=int:1:4 --study old", "differs from this one in its parameters"),
    ],
)
def test_a_sweep_that_could_not_work_or_would_mix_two_searches_is_refused(
    user, tmp_path, flags, said
):
    (tmp_path / "old").mkdir()
    Study(tmp_path / "old").begin(
        Search(["echo", "{x}"], [parameter("x=int:1:3")], "loss", False, None)
    )
    found = problem(user(SITE)(f"sweep --json --trials 2 {flags} -- echo {{x}}", code=2), "usage")
    assert said in f"{found['message']} {found['remedy']}"


def test_an_image_file_of_ones_own_is_run_under_its_name_as_typed(user, tmp_path):
    command, prefix = user(HERE), tmp_path / "prefix"
    stored = json.loads((prefix / "site.json").read_text())
    stored["jobs"]["software"].append(
        {"name": "tools", "image": True, "hosts": "localhost", "packages": None}
    )
    (prefix / "site.json").write_text(json.dumps(stored))
    (prefix / "activate/apptainer").write_text(f"PATH={prefix}/bin:$PATH\n")
    (prefix / "bin/apptainer").write_text('#!/bin/sh\necho "$@"\n')
    (prefix / "bin/apptainer").chmod(0o755)
    line = ("submit --wait --image", name := "it's $(mine).sif", "--", "true")
    command(*line, code=2)
    (tmp_path / name).touch()
    assert command(*line) == f"--quiet exec --no-eval {tmp_path / name} true\n"


@pytest.mark.parametrize(
    "command",
    [
        ("torchrun", "--standalone", "a.py"),
        ("torchrun", "--nnodes=1", "a.py"),
        ("sh", "-c", "torchrun --rdzv_endpoint=localhost:0 a.py"),
        ("sh", "-c", "accelerate launch a.py"),
    ],
)
def test_a_launcher_that_would_keep_to_one_host_is_refused_on_two(user, command):
    submit = user(SITE)
    refused = submit("submit --json --env torch --nodes 2 --gpus 8 --", *command, code=2)
    assert "would never meet" in problem(refused, "usage")["message"]
    script = submit("submit --env torch --gpus 8 --dry-run --", *command)
    assert "--ntasks-per-node=1" in directives(script)


def test_a_launcher_that_could_not_be_foreseen_stops_the_job(user, tmp_path):
    (tmp_path / "torchrun").write_text("#!/usr/bin/python3\nimport time; time.sleep(100)")
    (tmp_path / "torchrun").chmod(0o755)
    line = "submit --env torch --gpus 2 --wait --json -- sh -c"
    assert user(HERE)(line, "./torch?un", code=1)["cause"] == "launcher"


def test_one_process_runs_as_by_hand_and_sees_no_gpu_that_it_did_not_ask_for(user):
    printed = user(HERE)("submit --env torch --wait -- env").splitlines()
    assert not [line for line in printed if re.match(".*RANK=|.*WORLD_|MASTER_|TORCHEL", line)]
    assert "CUDA_VISIBLE_DEVICES=" in printed


def test_a_job_keeps_the_version_that_it_was_submitted_with(user, tmp_path):
    command, prefix = user(SITE), tmp_path / "prefix"
    (prefix / "envs/torch").mkdir(parents=True)
    (prefix / "envs/torch/current").symlink_to("0a1b")
    (prefix / "activate/torch-0a1b").write_text("export LOADED=first\n")
    script = command("submit --env torch --nodes 2 --gpus 4 --dry-run -- env")
    (prefix / "activate/torch").write_text("export LOADED=second\n")
    assert rank_variables(script, SLURM_PROCID="0")["LOADED"] == "first"
