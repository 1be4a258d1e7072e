"""A hang, a slow rank, or a job that is only quiet. The ranks here wait as they do on GPUs."""

import os
import sys
from dataclasses import replace

import pytest

from hpcdeploy.agent.watch import places
from hpcdeploy.agent.watch.hangs import Seen, judge
from hpcdeploy.agent.watch.places import Frame
from hpcdeploy.components.component import template
from tests.support import run

HOSTS = ["n0", "n1"]
SPINS = {"computes": True, "state": "R", "has_gpus": True}


def rank(number, line, **facts):
    where = f"train.py:{line}"
    return Seen(number, f"n{number // 2}", world=4, where=where, stack=[where], **facts)


def waiting(number, **facts):
    return rank(number, 90, **{"doing": "device", **SPINS, **facts})


def verdict(odd, silent=60, stall=None, **others):
    ranks = [waiting(number, **others) for number in (0, 1, 3)]
    found = judge([*ranks, *([odd] if odd else [])], HOSTS, silent, stall)
    return found.cause, found.rank, found.host, found.where


@pytest.mark.parametrize(
    "odd",
    [
        rank(2, 7),
        rank(2, 7, doing="polling"),
        rank(2, 7, doing="collective", **SPINS),
        rank(2, 7, doing="collective", long_work=True),
        rank(2, 7, state="T", long_work=True),
    ],
)
def test_a_rank_that_stands_while_the_others_wait_is_named(odd):
    assert verdict(odd) == ("hang", 2, "n1", "train.py:7")


def test_ranks_that_spin_at_any_line_wait_for_an_idle_one():
    assert verdict(rank(2, 7), doing="other")[:2] == ("hang", 2)
    assert verdict(rank(2, 7, **SPINS), doing="other")[0] == "running"


def test_a_rank_that_has_ended_is_named():
    assert verdict(None) == ("hang", 2, "n1", None)


@pytest.mark.parametrize("facts", [{"moves": True}, SPINS])
def test_a_rank_at_work_is_never_a_hang(facts):
    assert verdict(rank(2, 7, **facts), silent=10**5, stall=10)[0] == "running"


@pytest.mark.parametrize("facts", [{"long_work": True}, {"state": "D"}])
def test_a_checkpoint_that_waits_for_its_disk_has_half_an_hour(facts):
    assert verdict(rank(2, 7, **facts), silent=1700, stall=10)[0] == "running"
    assert verdict(rank(2, 7, **facts), silent=1900, stall=10)[0] == "hang"


def test_where_all_ranks_wait_alike_time_decides_and_no_rank_is_blamed():
    assert verdict(waiting(2))[0] == "running"
    assert verdict(waiting(2), silent=400) == ("hang", None, None, "train.py:90")


def test_an_idle_server_hangs_only_by_its_owners_word():
    causes = [judge([rank(0, 7)], HOSTS, 10**5, stall).cause for stall in (None, 600)]
    assert causes == ["running", "hang"]


def test_stacks_that_could_not_be_read_are_said_to_be_so():
    found = judge([Seen(0, "n0", unread="there is no py-spy", **SPINS)], HOSTS, 900, 60)
    assert (found.cause, "there is no py-spy" in found.remedy) == ("running", True)


def test_a_rank_is_slow_only_if_it_is_last_throughout_and_the_others_go_on():
    last = rank(2, 7, moves=True, waiting=[0.1, 0.1])
    others = {"waiting": [0.7, 0.8], "advances": True}
    assert verdict(last, **others)[:2] == ("slow-rank", 2)
    assert verdict(replace(last, waiting=[0.1, 0.7]), **others)[0] == "running"
    assert verdict(last, waiting=[1, 1])[0] == "running"


@pytest.mark.parametrize(
    ("source", "doing"),
    [
        ("while not ready():\n    time.sleep(1)", "polling"),
        ("while time.time() < end:\n    time.sleep(1)", "other"),
        ("while more():\n    work()", "other"),
        ("\nworld.Barrier()", "collective"),
        ("\nprint(loss.item())", "device"),
        ("def (\n", "other"),
    ],
)
def test_a_line_of_the_users_says_what_a_rank_does(source, doing):
    assert places.doing([Frame("/home/a.py", 2, "f")], lambda _: source) == doing


def test_the_sitecustomize_for_yama_leaves_the_programs_own_in_force(tmp_path):
    for name, text in (("ours", template("sitecustomize.py")), ("own", "MINE = 7")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "sitecustomize.py").write_text(text)
    variables = {"PYTHONPATH": os.pathsep.join(f"{tmp_path}/{name}" for name in ("ours", "own"))}
    done = run(sys.executable, "-c", "import sitecustomize as s; print(s.MINE)", env=variables)
    assert (done.stdout, done.stderr) == ("7\n", "")
