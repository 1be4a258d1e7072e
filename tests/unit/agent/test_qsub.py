"""What reaches `qsub`, and which one. The lab's tests have the real schedulers."""

import json
import os
import random
import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcdeploy.agent.jobs.launch import restore_variables
from hpcdeploy.agent.schedulers import long_values, pbs
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from tests.standins import write_programs

LONG = random.Random(0).randbytes(12_000).hex()
SHOW = (
    f"{sys.executable} -c 'import json, os, sys; "
    'print(json.dumps([sys.argv, dict(os.environ)]))\' "$@"'
)


def in_job(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        restore_variables()
        return dict(os.environ)


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Gives qsub's arguments and variables."""
    write_programs(tmp_path / "bin", qsub=f"{SHOW} > {tmp_path}/seen; echo 7")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")

    def submit(kind, *directives, **variables):
        with mock.patch.dict(os.environ, variables):
            assert SCHEDULERS[kind].submit("true", mock.Mock(extra=directives), False)[0] == "7"
        return json.loads((tmp_path / "seen").read_text())

    return submit


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.binary(max_size=20).filter(lambda value: b"\0" not in value).map(os.fsdecode))
def test_any_value_comes_out_of_chunks_as_it_went_in(value):
    mine = {"MINE": value, "LONG": LONG}
    assert in_job(long_values.packed(mine)) == mine


def test_a_job_of_a_job_gets_nothing_from_the_first_ones_chunks():
    first = long_values.packed({"LONG": LONG * 2 + LONG[::-1]})
    restored = in_job(first | long_values.packed(first | {"MINE": "new"}))
    assert (restored["MINE"], "LONG" in restored) == ("new", False)


def test_pbs_needs_only_the_variables_that_are_named_to_it_and_keeps_its_own(submit):
    mine, stale = "a,\"b\\,'\n", {"NCPUS": "64", "PBS_JOBID": "1", "CUDA_VISIBLE_DEVICES": "3"}
    words, variables = submit("pbs", MINE=mine, **stale)
    job = in_job(
        {name: variables[name] for name in words[words.index("-v") + 1].split(",")} | {"NCPUS": "2"}
    )
    assert [job.get(name) for name in ("MINE", *stale)] == [mine, "2", None, None]


@pytest.mark.parametrize("directive", ["-v A=1", "-m n -vA=1"])
def test_a_directives_variables_travel_with_ours(submit, directive):
    words, variables = submit("pbs", directive, MINE="x")
    job = in_job({name: variables[name] for name in words[words.index("-v") + 1].split(",")})
    assert (words.count("-v"), job["A"], job["MINE"]) == (1, "1", "x")


def test_a_variable_that_grid_engine_cuts_arrives_whole_and_its_own_stay(submit):
    _, variables = submit("gridengine", LONG=LONG, JOB_ID="1")
    job = in_job(
        {name: value[: 9998 - len(name)] for name, value in variables.items()} | {"JOB_ID": "7"}
    )
    assert (job["LONG"], job["JOB_ID"]) == (LONG, "7")


def test_pbs_own_programs_win_over_another_schedulers(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(write_programs(tmp_path / "other", qsub="", qdel="")))
    monkeypatch.setattr(pbs, "PREFIX", str(tmp_path))
    write_programs(tmp_path / "bin", qsub="")
    assert [pbs.program("qsub"), pbs.program("qdel")] == [
        f"{tmp_path}/bin/qsub",
        f"{tmp_path}/other/qdel",
    ]
