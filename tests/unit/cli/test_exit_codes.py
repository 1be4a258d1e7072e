"""Exit code 2 means that nothing changed."""

import pytest

from hpcdeploy import api
from hpcdeploy.base import effects
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.operations import changing

REFUSAL = BadInput(Problem("usage", "No.", "Do otherwise."))


def refused_after(*undoing):
    outcome = Outcome()
    with outcome.catching():
        for undo in undoing:
            effects.changing(undo)
        raise REFUSAL
    return outcome


def test_a_refusal_after_a_change_is_a_failure():
    outcome = refused_after(None)
    assert (outcome.exit_code, type(outcome.error)) == (1, Failure)
    assert refused_after().exit_code == 2


def test_changes_are_taken_back_only_if_all_can_be():
    undone = []
    assert refused_after(lambda: undone.append(1), None).exit_code == 1
    assert refused_after(lambda: undone.append(2), lambda: undone.append(3)).exit_code == 2
    assert undone == [3, 2]


def test_a_command_that_is_refused_once_hosts_have_changed_exits_with_1(fake, monkeypatch):
    def refuse(*_):
        raise REFUSAL

    site = fake()
    monkeypatch.setattr(changing.ChangeRun, "validate", refuse)
    assert site.apply("--yes", code=1)["problems"][-1]["code"] == "usage"
    site.apply(code=2)


def test_a_refused_command_leaves_no_lock_behind(write, channel, tmp_path):
    text = "os: debian-12\nsoftware: {channels: ./channel}\nenvironments:\n"
    file = write(
        f"{text}  a: {{packages: [numpy], cuda: none}}\n  b: {{packages: [nothing-so-named], cuda: none}}\n"
    )
    with pytest.raises(BadInput):
        api.render(api.load(file), tmp_path / "out")
    assert not (tmp_path / "locks").exists()
    assert not (tmp_path / "out").exists()
    # Here the lock of a is replaced before b is refused, so BadInput is not raised.
    file = write(f"{text}  a: {{packages: [numpy], cuda: none}}\n")
    api.lock(api.load(file))
    file = write(
        f"{text}  a: {{packages: [python], cuda: none}}\n  b: {{packages: [nothing-so-named], cuda: none}}\n"
    )
    assert not api.lock(api.load(file)).ok
