"""Sweeps: reading values, grids, pruning, and resuming. Jobs run only on this machine."""

import math
import os
import re
import shutil
import statistics
import subprocess
import sys

import pytest

from hpcdeploy.agent.jobs import logs, trial
from hpcdeploy.agent.jobs.metric import Reader
from hpcdeploy.agent.jobs.pruning import Pruning
from hpcdeploy.agent.jobs.study import Search, Study, parameter
from tests.support import problem
from tests.unit.agent.test_own_environment import BARE
from tests.unit.agent.test_submit import HERE

OURS = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"}
NANO = "iter 9: loss 3.5, time 8ms\nstep 10: train loss 2.5, val loss 2.76\n"


def outcome(tmp_path, log, reader, code=0):
    (tmp_path / "1.log").write_text(log)
    (tmp_path / "1.exit").write_text(f"{code}\n")
    found = Study(tmp_path).outcome(1, {}, reader)
    return found.failure or found.value


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("loss=3\nepoch 2 loss: 1.5e-2 val_loss: 9\n", 0.015),
        ('{"loss": -0.25, "train/loss": 4}', -0.25),
        ("The final loss = 2.", 2),
        ("loss=3\nloss=2.5\nfinal loss: 2", 2),
        ("loss=1\nloss=nan", "loss is nan"),
        ('{"loss": 1}\n{"loss": -Infinity}', "loss is -Infinity"),
        ("loss=0.5\nloss: InfoNCE", 0.5),
        ("{'loss': '0.25', 'eval_loss': '9', 'epoch': '1'}", 0.25),
        ("loss:\ttensor(1.5e-03, device='cuda:0')", 0.0015),
        ("{'loss': np.float64(2.0)}", 2),
        ("accuracy=1", "it printed no `loss=VALUE`"),
        ("loss: 1,234.5", 1234.5),
        ("loss: 1,234,567", 1234567),
        ("loss=0.5,3,lr=1", 0.5),
        ("loss: 1,234", "it printed 1,234, where the comma could mean two things"),
        ("loss: 0,5", "it printed 0,5, where the comma could mean two things"),
        ("val loss 2.76", 2.76),
        ("loss=2\nskipped the loss 3 times", 2),
        ("loss: 2\nbest loss: 1", 2),
        ("act=relu loss=3\nact=gelu loss=2", 2),
        ("\x1b[1mloss\x1b[0m: \x1b[32m0.5\r\n", 0.5),
        (NANO, 3.5),
    ],
)
def test_a_trials_value_is_the_last_that_it_printed(tmp_path, log, expected):
    assert outcome(tmp_path, log, Reader("loss", None)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5e-01,", 0.15),
        ("2]", 2),
        ("1,234.5;", 1234.5),
        ("1,234,", "it printed 1,234, where the comma could mean two things"),
    ],
)
def test_a_pattern_may_take_what_ends_the_value(tmp_path, text, expected):
    assert outcome(tmp_path, f"val loss {text} lr 1", Reader("loss", r"loss (\S+)")) == expected


@pytest.mark.parametrize("words", [("train", "best"), ("gen", "disc")])
def test_two_metrics_of_one_name_give_a_message_and_no_guess(tmp_path, words):
    log = "".join(f"{word} loss: {value}\n" for value, word in enumerate(words))
    assert "name one with --metric" in outcome(tmp_path, log, Reader("loss", None))
    assert outcome(tmp_path, log, Reader(f"{words[0]} loss", None)) == 0


def test_a_pattern_finds_the_value_and_a_failed_command_has_none(tmp_path):
    assert outcome(tmp_path, NANO, Reader("loss", r"val loss (\S+)")) == 2.76
    assert "no number" in outcome(tmp_path, NANO, Reader("loss", r"(val) loss"))
    assert outcome(tmp_path, NANO, Reader("loss", None), code=2) == "exit code 2"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--param x=float:0:1 --grid", "every value of x"),
        ("--param x=int:0:99999999999999999999999 --grid", "over 100,000"),
        ("--param x=int:0:1", "Give --trials or --grid"),
        ("--param x=int:0:1 --trials 2 --seeds 1,2,3", "--trials 3"),
        ("--trials 2", "nothing to search"),
        ("--seeds 1,2 --metric-pattern loss", "one group"),
        ("--seeds 1,2 --metric-pattern (", "not a regular expression"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(user, flags, said):
    found = problem(user(BARE)(f"sweep --json {flags} -- echo {{x}} {{seed}}", code=2), "usage")
    assert said in f"{found['message']} {found['remedy']}"


def test_a_grid_keeps_its_snapshot_when_it_resumes_and_the_mean_of_seeds_counts(user, tmp_path):
    pytest.importorskip("optuna")
    command = user(BARE)
    (project := tmp_path / "paper").mkdir()
    # One seed of x=2 is the best of all, and x=1 has the best mean.
    script = 'mkdir -p out; touch out/$1$2; case $1$2 in 10) v=3;; 11) v=4;; 20) v=1;; *) v=9;; esac; echo "loss=$v"'
    (project / "t.sh").write_text(script)
    line = (
        "sweep --json --snapshot --grid --param x=int:1:2 --seeds 0,1 {} -- sh t.sh {{x}} {{seed}}"
    )
    command(line.format("--trials 2"), cwd=project, **OURS)
    (project / "t.sh").write_text("exit 1")
    refused = command(line.format("--gpus 1"), cwd=project, code=2, **OURS)
    assert "ran with no --gpus" in problem(refused, "usage")["message"]
    document = command(line.format(""), cwd=project, **OURS)
    assert [one["value"] for one in document["trials"]] == [3, 4, 1, 9]
    assert (document["best"]["parameters"], document["best"]["value"]) == ({"x": 1}, 3.5)
    assert sorted(os.listdir(project / "out")) == ["10", "11", "20", "21"]
    assert not (project / "out").is_symlink()


def test_a_study_keeps_the_version_of_its_environment_or_is_refused(user, tmp_path):
    command = user(HERE.replace("[python]", "[optuna]"))
    versions = tmp_path / "prefix/envs/torch"
    (versions / "0a1b").mkdir(parents=True)
    (versions / "current").symlink_to("0a1b")
    line = "sweep --json --env torch --seeds 1 {} -- echo {{seed}}"
    # Its one trial does not finish, since this environment has no Python.
    command(line.format(""), code=1)
    (versions / "current").unlink()
    (versions / "current").symlink_to("ffff")
    assert "torch-0a1b" in command(line.format("--dry-run"))["script"]
    (versions / "0a1b").rmdir()
    assert "ran with" in problem(command(line.format(""), code=2), "usage")["message"]


def test_the_log_of_a_sweeps_job_points_to_those_of_its_trials(user, tmp_path):
    command = user(HERE.replace("[python]", "[optuna]"))
    swept = command("sweep --json --env torch --seeds 1 -- echo {seed}", code=1)
    shown = command("job logs 1 --json")
    assert f"{swept['study']}/N.log" in problem(shown, "trial-logs")["remedy"]
    assert logs.trial_logs(f"{tmp_path}/job-1.log") is None


def test_a_poor_trial_is_ended_while_it_runs(user, tmp_path):
    pytest.importorskip("optuna")
    script = "echo loss=$1; [ $1 != 9 ] || exec sleep 600; echo loss=$1; echo loss=$1"
    line = "sweep --json --prune --grid --parallel 1 --param x=choice:3,2,1,9 -- sh -c"
    document = user(BARE)(line, script, "sh", "{x}", **OURS)
    *_, last = document["trials"]
    assert (last["pruned"], last["steps"], document["best"]["value"]) == (True, 1, 1)
    assert document["problems"] == []


def verdict(curve, others, direction="minimize"):
    """The step at which a trial is stopped, once `others` have run to their ends."""
    optuna = pytest.importorskip("optuna")
    study = optuna.create_study(direction=direction)
    for other in others:
        whole = study.ask()
        Pruning(whole).is_poor(other)
        study.tell(whole, other[-1])
    pruning = Pruning(study.ask())
    return next((step for step, value in enumerate(curve, 1) if pruning.is_poor([value])), None)


def falling(start, pace, steps=32):
    return [start - pace * math.log2(step) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("curve", "stopped"),
    [
        (falling(9, 0.1), 4),
        (falling(4, 0.1), None),
        # It is last at first, and gains fast enough to win.
        (falling(9, 1), None),
        (falling(4, 0.1)[:10] + [9] * 22, 16),
        ([math.nan] * 32, 4),
    ],
)
def test_a_trial_is_stopped_unless_it_leads_or_is_about_to(curve, stopped):
    others = [falling(start, 0.1) for start in (5, 6, 7)]
    assert verdict(curve, others) == stopped
    assert verdict(curve, others[:2]) is None
    mirrored = [[-value for value in one] for one in (curve, *others)]
    assert verdict(mirrored[0], mirrored[1:], "maximize") == stopped


def test_a_long_trial_is_judged_by_means_and_not_by_one_batch():
    others = [falling(start, 0, 1000) for start in (5, 6, 7)]
    assert verdict(falling(9, 0, 1000), others) == 120
    assert verdict([*falling(4, 0, 119), 9, *falling(4, 0, 880)], others) is None


def test_the_seeds_of_a_sampled_point_share_it_and_the_sampler_follows_the_mean(tmp_path):
    pytest.importorskip("optuna")
    study = Study(tmp_path)
    search = Search([], [parameter("x=float:0:1")], "loss", False, 0, seeds=["7", "8"])
    for first in range(1, 40, 2):
        # The second seed asks first. Alone, it would favour the other end.
        for number in (first + 1, first):
            x = float(re.search(r"TRIAL_x=(\S+)", trial.ask(study, search, number))[1])
            study.log(number).write_text(f"loss={3 * x if number == first else -x}")
            (tmp_path / f"{number}.exit").write_text("0")
        for number in (first, first + 1):
            trial.tell(study, search, number)
    tried = [study.trial(number).parameters for number in study.finished()]
    assert [one["seed"] for one in tried] == ["7", "8"] * 20
    points = [one["x"] for one in tried[::2]]
    assert (points, len(set(points))) == ([one["x"] for one in tried[1::2]], 20)
    assert statistics.median(points[10:]) < 0.25


def test_results_are_in_her_folder_though_the_sweep_was_killed(user, tmp_path):
    pytest.importorskip("optuna")
    command = user(BARE)
    (project := tmp_path / "paper").mkdir()
    (project / "t.sh").write_text(
        'until [ -e ~/go ]; do sleep 0.1; done; mkdir -p out; echo "loss=$1" | tee out/$1'
    )
    words = ["sweep", "--snapshot", "--gpus", "1", "--seeds", "1,2", "--", "sh", "t.sh", "{seed}"]
    with subprocess.Popen(
        [tmp_path / "prefix/bin/hpcdeploy", *words],
        cwd=project,
        env={
            "HOME": str(tmp_path),
            "CUDA_VISIBLE_DEVICES": f"c{os.getpid()},d{os.getpid()}",
            **OURS,
        },
        stderr=subprocess.PIPE,
    ) as sweep:
        assert any(b"Submitted job 1" in line for line in sweep.stderr)
        sweep.kill()
    (tmp_path / "go").touch()
    command("job wait 1")
    shutil.rmtree(project / ".hpcdeploy")
    assert sorted(os.listdir(project / "out")) == ["1", "2"]
