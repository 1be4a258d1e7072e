"""--snapshot"""

import json
import os
import sys
from pathlib import Path

import pytest

from hpcdeploy.agent.jobs import snapshot
from hpcdeploy.agent.jobs.code_files import code_files
from hpcdeploy.base.problems import BadInput
from tests.support import run
from tests.unit.agent.test_own_environment import BARE

TRAIN = """
import os, helper, library
read = [open(name).read() for name in ("conf/run.yaml", "data/late.bin", "../corpus.bin")]
os.makedirs("out", exist_ok=True)
open("out/result", "w").write(" ".join([helper.WORD, library.WORD, *read]))
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder):
    run("git", "init", "-q", folder)
    run("git", "-C", folder, "add", ".")
    run("git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@a", "commit", "-qm", "One")
    return run("git", "-C", folder, "rev-parse", "HEAD").stdout.strip()


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(tmp_path / "work/paper", {"train.py": "old"})
    monkeypatch.chdir(tmp_path / "work/paper")
    return tmp_path / "work/paper"


def test_a_job_that_waits_runs_the_code_as_submitted_and_its_results_land_here(
    user, project, tmp_path
):
    command = user(BARE)
    code = {"helper.py": "WORD = 'old'", "src/library.py": "WORD = 'old'", "conf/run.yaml": "old"}
    write(project, {**code, "train.py": TRAIN, "run.sh": "python train.py", "../corpus.bin": "up"})
    head = commit(project)
    write(project, {"helper.py": "WORD = 'edited'"})
    run(sys.executable, "-m", "venv", "--without-pip", project / ".venv")
    (packages,) = project.glob(".venv/lib/python*/site-packages")
    (packages / "editable.pth").write_text(f"{project}/src\n")
    active = {"cwd": project, "PATH": f"{project}/.venv/bin:/usr/bin:/bin"}

    command("submit -- sh -c", "until [ -e go ]; do sleep 0.1; done", **active)
    document = command("submit --json --snapshot --after 1 -- sh", project / "run.sh", **active)
    write(project, dict.fromkeys([*code, "train.py", "run.sh"], "broken ("))
    write(project, {"data/late.bin": "data", "go": ""})
    command("job wait 2")

    assert (project / "out/result").read_text() == "edited old old data up"
    assert not (project / "out").is_symlink()
    assert document["commit"] == head
    assert "+WORD = 'edited'" in Path(document["snapshot"], "changes.diff").read_text()
    copied = json.loads(Path(document["snapshot"], "snapshot.json").read_text())["files"]
    assert sorted(copied) == sorted([*code, "train.py", "run.sh"])
    assert ".hpcdeploy" not in run("git", "-C", project, "status", "--short").stdout


@pytest.mark.parametrize("with_git", [True, False])
def test_data_checkpoints_and_environments_are_not_copied(project, with_git):
    code = ["configs/a.json", "data/prepare.py", "local.yaml", "pkg/a b.py", "train.py"]
    others = ["data/train.bin", "last.ckpt", "outputs/1/config.yaml", "env/pyvenv.cfg", "env/a.py"]
    write(project, dict.fromkeys([*code, *others, "big/.nosnapshot", "big/a.py"], ""))
    write(project, {f"labels/{number}.yaml": "" for number in range(1001)})
    write(project, {"data/big.json": " " * 2**21, ".train-1.log.json": "{}"})
    if with_git:
        write(project / ".git/info", {"exclude": "local.yaml\nenv\noutputs\nlabels\nbig\n"})
        commit(project)
    assert code_files(project, []) == code


def test_a_large_copy_is_refused_with_its_cause_and_leaves_nothing(project):
    write(project, {"generated/table.py": ""})
    os.truncate(project / "generated/table.py", 2**30)
    with pytest.raises(BadInput, match=r"1,024 MiB.*largest part is generated"):
        snapshot.take("a", ["true"])
    assert not (project / ".hpcdeploy").exists()


def test_results_show_while_the_job_runs_and_a_restart_finds_them(project):
    taken = snapshot.take("a", ["true"])
    shown = set()
    for step in "12":
        taken.link_inputs()
        write(taken.code, {"out/log": step, "partial": step})
        taken.show_results(shown)
        assert (project / "out/log").read_text() == step
        (taken.code / "partial").replace(taken.code / "last.pt")
        taken.show_results(shown)
        assert taken.return_results() == []
        assert (taken.code / "last.pt").read_text() == (project / "last.pt").read_text() == step
        assert sorted(os.listdir(project)) == [".hpcdeploy", "last.pt", "out", "train.py"]
        assert not any(path.is_symlink() for path in project.iterdir())


def test_two_jobs_results_are_merged_and_no_edit_is_overwritten(project):
    write(project, {"scores.json": "0"})
    first, second = (snapshot.take(name, ["true"]) for name in "ab")
    write(first.code, {"runs/a": "a", "scores.json": "first"})
    write(second.code, {"runs/b": "b", "train.py": "by the job"})
    write(project, {"train.py": "by her"})
    assert first.return_results() == []
    assert second.return_results() == [second.code / "train.py"]
    assert sorted(os.listdir(project / "runs")) == ["a", "b"]
    assert (project / "scores.json").read_text() == "first"
    assert (project / "train.py").read_text() == "by her"


def test_a_folder_that_was_deleted_between_runs_can_be_made_again(project):
    (project / "out").mkdir()
    taken = snapshot.take("a", ["true"])
    taken.link_inputs()
    (project / "out").rmdir()
    taken.link_inputs()
    (taken.code / "out").mkdir()
    taken.return_results()
    assert (project / "out").is_dir()


def test_a_checkpoint_that_the_job_renames_is_kept(project):
    write(project, {"last.pt": "first"})
    taken = snapshot.take("a", ["true"])
    taken.link_inputs()
    (taken.code / "last.pt").rename(taken.code / "previous.pt")
    write(taken.code, {"last.pt": "second"})
    taken.return_results()
    assert (project / "previous.pt").read_text() == "first"
    assert (project / "last.pt").read_text() == "second"


@pytest.mark.parametrize("name", ["all.csv", "out/all.csv"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_jobs_that_write_one_new_file_lose_nothing(project, name, order):
    jobs = [snapshot.take(one, ["true"]) for one in "ab"]
    for job in jobs:
        job.link_inputs()
    for job, row in zip(jobs, "ab", strict=True):
        write(job.code, {name: row})
    (kept,) = [path for index in order for path in jobs[index].return_results()]
    assert {kept.read_text(), (project / name).read_text()} == {"a", "b"}


def test_each_file_that_stayed_is_named():
    assert snapshot.left_behind([Path("a.csv"), Path("b.csv")]).split()[-2:] == ["a.csv", "b.csv"]
