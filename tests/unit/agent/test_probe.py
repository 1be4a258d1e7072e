import os
import shutil
from pathlib import Path

import pytest

from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.agent.probe.packages import HasDeb
from hpcdeploy.agent.probe.system import Describe, ReadFile
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.remote.route import route


@pytest.fixture
def here(load):
    cluster = load("connection: local\nbecome: false\nnodes: {a: {hosts: here}}")
    return lambda *questions: ask(cluster, {"here": questions}).answers["here"]


def test_answers_come_back_typed(here):
    said = Run("printf '%s' 'é \"{{ x }}\"' $HPCDEPLOY_HOST; echo no >&2; exit 3")
    answers = here(Describe(), said)
    assert answers[Describe()].cpus == os.cpu_count()
    assert answers[said] == Output(3, 'é "{{ x }}"here', "no\n")


def test_a_command_that_hangs_is_unknown_is_ended_and_holds_up_no_other(here, tmp_path):
    hangs, works = Run(f"echo $$ > {tmp_path}/pid; exec sleep 600", seconds=1), Run("true")
    answers = here(hangs, works)
    with pytest.raises(Unknown, match="no answer in 1 s"):
        answers[hangs]
    assert answers[works].code == 0
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_a_file_that_cannot_be_read_is_unknown_and_not_absent(here, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    loop, absent = ReadFile(str(tmp_path / "loop")), ReadFile(str(tmp_path / "absent"))
    answers = here(loop, absent)
    assert not answers[absent].exists
    with pytest.raises(Unknown):
        answers[loop]


@pytest.fixture
def dpkg_database(tmp_path, monkeypatch):
    if not shutil.which("dpkg-query"):
        pytest.skip("needs dpkg")
    monkeypatch.setenv("DPKG_ADMINDIR", str(tmp_path))
    return tmp_path / "status"


def test_only_a_package_that_is_wholly_installed_counts(here, dpkg_database):
    states = {
        "munge": "installed",
        "slurmd": "half-installed",
        "lmod": "unpacked",
        "chrony": "config-files",
    }
    rest = (
        "Version: 1\nArchitecture: amd64\nMulti-Arch: same\nMaintainer: none\nDescription: none\n\n"
    )
    dpkg_database.write_text(
        "".join(f"Package: {n}\nStatus: hold ok {state}\n{rest}" for n, state in states.items())
    )
    questions = [HasDeb(name) for name in (*states, "mung", "sssd")]
    answers = here(*questions)
    assert [question.name for question in questions if answers[question]] == ["munge"]


def test_packages_are_unknown_and_not_absent_where_their_database_is_damaged(here, dpkg_database):
    dpkg_database.write_text("Package: munge\nStatus: install ok inst")
    questions = HasDeb("munge"), HasDeb("lmod")
    answers = here(*questions)
    for question in questions:
        with pytest.raises(Unknown, match="parsing file"):
            answers[question]


def test_content_stays_on_the_host_unless_it_is_asked_for(here, tmp_path):
    (tmp_path / "key").write_text("secret")
    question = ReadFile(str(tmp_path / "key"))
    assert "secret" not in repr(here(question)[question])


def test_ssh_options_reach_ssh_and_the_lab_ignores_them(load, tmp_path):
    text = (
        "ssh: {user: me, port: 2200, identity_file: my key, jump: gate, host: '{name}.x'}\n"
        "nodes: {a: {hosts: a1}}\n"
    )
    cluster = load(text)
    command = route(cluster, cluster.hosts["a1"]).ssh_command()
    assert command[-8:] == ["-l", "me", "-p", "2200", "-i", str(tmp_path / "my key"), "--", "a1.x"]
    assert "ProxyJump=gate" in command
    lab = load(f"{text}connection: lab")
    assert not {"me", "a1.x", "ProxyJump=gate"} & set(route(lab, lab.hosts["a1"]).ssh_command())
