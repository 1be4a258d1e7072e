"""What a role does with a guard's answer, under the real Ansible on this machine."""

import subprocess

import pytest

from hpcdeploy.playbooks.tree import whole_tree
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import Command
from tests.support import BIN, run

LOCAL = "connection: local\nbecome: false\nnodes: {here: {hosts: here}}\n"
CONSEQUENCE = "echo 'consequence: erases a disk'; false"


@pytest.fixture
def play(load, tmp_path):
    """Runs the rendered tree of commands that each make a file, and gives the files' names."""

    def play(code, **commands):
        made = tmp_path / "made"
        made.mkdir(exist_ok=True)
        resources = tuple(
            Command(name=name, script=f"touch {made / name}", **fields)
            for name, fields in commands.items()
        )
        whole_tree(load(LOCAL), [Part("here", "own", "base", "base", resources)]).write(tmp_path)
        run(BIN / "ansible-playbook", "site.yml", cwd=tmp_path, code=code)
        return sorted(path.name for path in made.iterdir())

    return play


def test_only_a_guard_that_says_what_differs_lets_its_change_through(play):
    made = play(
        2,
        in_place={"guard": "true"},
        unreadable={"guard": "exit 2", "isolated": True},
        refused={"guard": "echo 'refused: it holds data'; false", "isolated": True},
        unasked={"guard": CONSEQUENCE, "needs_consent": True, "isolated": True},
        agreed={"guard": CONSEQUENCE},
        stopping={"guard": "exit 2"},
        after={"guard": "false"},
    )
    assert made == ["agreed"]


def test_run_alone_the_tree_stops_before_it_would_harm_a_job(play):
    with subprocess.Popen(["slurmstepd: [7.batch]", "60"], executable="sleep") as step:
        try:
            made = play(
                2,
                in_place={"guard": "true", "disturbs_jobs": True},
                harmless={"guard": "echo 'harmless: a flag'; false", "disturbs_jobs": True},
                reboot={"guard": "false", "disturbs_jobs": True},
            )
        finally:
            step.kill()
    assert made == ["harmless"]
