import os
import threading

import pytest

from hpcdeploy.base.problems import BadInput
from hpcdeploy.remote import fan_out
from hpcdeploy.remote.fan_out import Exchange


def ends(scripts, at_once=8, first=b"a\n", seconds_to_cue=60):
    found = {}

    def talk(index, script):
        command = ["sh", "-c", script]
        found[index] = yield Exchange(command, first, b"cue", b"b\n", seconds_to_cue, 60)
        assert threading.active_count() == threads

    threads = threading.active_count()
    fan_out.run((talk(*numbered) for numbered in enumerate(scripts)), at_once, os.environ)
    return [found[index] for index in range(len(scripts))]


def test_each_gets_all_of_a_large_input_and_the_rest_only_after_its_cue():
    found = ends(["head -c 300000 >/dev/null; echo cue; cat"] * 20, first=b"x" * 300_000)
    assert set(found) == {(0, b"cue\nb\n", b"", True)}


def test_one_that_fails_or_never_gives_its_cue_holds_up_no_other(tmp_path):
    silent = f"read a; read b; touch {tmp_path}/ran"
    found = ends(["echo no >&2; exit 255", silent], first=b"a\n", seconds_to_cue=2)
    assert found == [(255, b"", b"no\n", False), (None, b"", b"", False)]
    assert not (tmp_path / "ran").exists()


def test_no_more_run_at_once_than_is_asked(tmp_path):
    script = f"echo cue; mkdir {tmp_path}/one && sleep 0.05 && rmdir {tmp_path}/one"
    assert [ended.code for ended in ends([script] * 4, at_once=1)] == [0] * 4


@pytest.mark.parametrize("text", ["0", "many", "", "-1", "99999"])
def test_a_fan_out_that_is_no_count_is_refused(monkeypatch, text):
    monkeypatch.setenv(fan_out.VARIABLE, text)
    with pytest.raises(BadInput):
        fan_out.width()
