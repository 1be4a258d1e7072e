import json
import pickle
import socket
import sys
from dataclasses import fields

import pytest

import hpcdeploy
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.operations.plan import ReviewResult
from hpcdeploy.operations.render import RenderResult
from hpcdeploy.operations.rollback import RollbackResult
from hpcdeploy.operations.validate import ValidateResult
from tests.support import hpcdeploy_json, run

HERE = (
    "connection: local\nbecome: false\nnodes: {here: {hosts: localhost, cpus: 4096}}\n"
    "software: {prefix: prefix}\n"
)


def test_load_describes_the_cluster_and_keeps_its_warnings(write):
    nodes = (
        "nodes: {a: {hosts: h, roles: [controller]}, b: {hosts: 'n[9-10]', cpus: 1, gpus: "
        "{model: new}}}"
    )
    file = write(f"os: debian-12\n{nodes}\nscheduler: {{partitions: {{p: {{nodes: b}}}}}}")
    cluster = hpcdeploy.load(str(file))
    assert (cluster.name, cluster.file, cluster.hosts) == ("test", file, ("h", "n9", "n10"))
    assert cluster.partitions == {"p": ("n9", "n10")}
    assert "nodes.b.gpus" in cluster.warnings[0].path


def test_bad_input_raises_with_every_problem_and_crosses_processes(write):
    with pytest.raises(hpcdeploy.BadInput) as refused:
        hpcdeploy.load(write("oss: debian-12\nuser: {}"))
    copy = pickle.loads(pickle.dumps(refused.value))
    assert [(problem.line, problem.path) for problem in copy.problems] == [(3, "oss"), (4, "user")]


def test_a_failed_check_is_a_false_result_that_agrees_with_the_command(write, capsys):
    file = write(HERE)
    result = hpcdeploy.validate(hpcdeploy.load(file), only="host.cpus")
    assert (bool(result), capsys.readouterr().out) == (False, "")
    (check,) = [check for check in result.checks if check.status == "fail"]
    assert (check.id, check.hosts, check.expected) == ("host.cpus", ("localhost",), 4096)
    printed = hpcdeploy_json("validate", file, "--only", "host.cpus", code=1)["checks"]
    assert [json.loads(json.dumps(vars(check))) for check in result.checks] == printed


def test_it_works_on_the_file_as_it_was_loaded_from_any_folder(
    write, tmp_path, monkeypatch, channel
):
    file = write(
        f"software: {{channels: [{channel}]}}\n"
        f"environments: {{e: {{packages: [numpy], cuda: none}}}}"
    )
    monkeypatch.chdir(tmp_path)
    cluster = hpcdeploy.load(file.name)
    file.write_text("broken")
    monkeypatch.chdir(channel)
    missing = hpcdeploy.lock(cluster, check=True)
    assert (missing.ok, [lock.status for lock in missing.locks], len(missing.problems)) == (
        False,
        ["missing"],
        1,
    )
    (lock,) = hpcdeploy.lock(cluster).locks
    assert (lock.status, lock.file) == ("written", tmp_path / "locks/test/e.conda-lock.yml")
    assert hpcdeploy.render(cluster, tmp_path / "out")
    assert (tmp_path / "out/locks/e.conda-lock.yml").read_text() == lock.file.read_text()


def test_a_host_that_cannot_be_reached_is_a_result_and_not_an_exception(write):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ssh = f"ssh: {{host: 127.0.0.1, port: {closed.getsockname()[1]}}}"
        cluster = hpcdeploy.load(write(f"os: debian-12\n{ssh}\nnodes: {{a: {{hosts: 'a[1-3]'}}}}"))
        result = hpcdeploy.plan(cluster, limit=["a1", "a3"])
    assert (result.ok, result.unreachable, result.problems[0].code) == (
        False,
        ("a1", "a3"),
        "unreachable",
    )
    assert result.unread == ("a1", "a3")


@pytest.mark.parametrize("kind", [ReviewResult, RollbackResult, ValidateResult, RenderResult])
def test_a_result_has_each_key_of_the_commands_json(kind):
    keys = {own.name for own in fields(kind)} - {own.name for own in fields(Outcome)}
    assert keys - {own.name for own in fields(hpcdeploy.Result)} == set()


@pytest.mark.parametrize(
    "options", [{"limit": []}, {"limit": "other"}, {"adopt": "slurm"}, {"batch": 0}, {"wait": "5"}]
)
def test_a_bad_argument_raises_before_any_change(write, tmp_path, options):
    with pytest.raises(hpcdeploy.BadInput):
        hpcdeploy.apply(hpcdeploy.load(write(HERE)), **options)
    assert not (tmp_path / "prefix").exists()


def test_a_path_in_place_of_a_cluster_is_explained():
    with pytest.raises(TypeError, match=r"hpcdeploy\.load"):
        hpcdeploy.plan("cluster.yaml")


def test_importing_the_package_is_light_and_no_module_hides_a_function():
    program = (
        "import hpcdeploy, pkgutil, sys; assert 'pydantic' not in sys.modules\n"
        "print(*{module.name for module in pkgutil.iter_modules(hpcdeploy.__path__)} & "
        "set(hpcdeploy.__all__))"
    )
    assert run(sys.executable, "-c", program).stdout == "\n"
