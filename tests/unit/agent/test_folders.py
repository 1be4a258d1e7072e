import os
import stat

import pytest

from hpcdeploy.agent.changes import folders
from hpcdeploy.agent.changes.steps import Refused, writing
from tests.support import run


def make_scratch(path):
    steps = list(folders.scratch(str(path), False, os.getuid()))
    for step in steps:
        run("sh", "-ec", step.script)
    return steps


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("there", ["", "scratch", "scratch/lost+found", "scratch/jobs"])
def test_a_new_or_empty_folder_becomes_scratch_and_may_then_hold_files(tmp_path, there):
    (tmp_path / there).mkdir(parents=True, exist_ok=True)
    scratch = tmp_path / "scratch"
    make_scratch(scratch)
    assert (mode(scratch), mode(scratch / "jobs")) == (0o1777, 0o755)
    (scratch / "jobs/7").mkdir()
    assert make_scratch(scratch) == []


@pytest.mark.parametrize(
    ("before", "data", "named"),
    [(0o750, "jobs/2", "'jobs/2'"), (0o755, "thesis/1", "'thesis'"), (0o1777, "jobs/2", "'2'")],
)
def test_a_folder_with_data_is_refused_by_the_names_in_it(tmp_path, before, data, named):
    (tmp_path / data).mkdir(parents=True)
    (tmp_path / data).parent.chmod(0o700)
    tmp_path.chmod(before)
    with pytest.raises(Refused, match=f"holds {named}"):
        make_scratch(tmp_path)
    assert mode(tmp_path) == before


def test_slurm_is_given_only_a_folder_that_is_empty_or_its_own(tmp_path):
    assert list(folders.reserving(str(tmp_path), "Slurm", ["node_state"])) == []
    (tmp_path / "thesis").touch()
    with pytest.raises(Refused, match="holds 'thesis', and would be given to Slurm"):
        folders.reserving(str(tmp_path), "Slurm", ["node_state"])
    (tmp_path / "node_state").touch()
    assert list(folders.reserving(str(tmp_path), "Slurm", ["node_state"])) == []


def test_a_private_file_that_is_rewritten_stays_private(tmp_path):
    (fstab := tmp_path / "fstab").touch(0o600)
    run("sh", "-ec", writing(str(fstab), "password=x\n"))
    assert (mode(fstab), fstab.read_text()) == (0o600, "password=x\n")
