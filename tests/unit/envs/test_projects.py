"""A pyproject.toml is taken as uv takes it, and its own code stays apart from the lock."""

# ruff: noqa: F811

import pytest
import yaml

from hpcdeploy.envs import building, cache, locks, sources
from hpcdeploy.envs.kit import kit
from hpcdeploy.envs.request import request
from hpcdeploy.operations.listener import Listener
from tests.channel import like_conda_forge, package, write_channel, write_wheel
from tests.unit.envs.test_wheels import index  # noqa: F401

PROJECT = '[project]\nname = "paper"\nversion = "1.4"\ndependencies = ["six"]\n'
BUILD = '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n'
MORE = """\
[project.optional-dependencies]
gpu = ["fast"]
all = ["paper[gpu]"]
[dependency-groups]
dev = ["linter"]
eval = ["metrics", {include-group = "plots"}]
plots = ["plotter"]
"""
CU121 = """\
[project]
name = "paper"
version = "1"
dependencies = ["torch"]
[project.optional-dependencies]
old = []
[tool.uv.sources]
torch = [{index = "old", extra = "old"}]
[[tool.uv.index]]
name = "old"
url = "http://127.0.0.1:1/whl/cu121"
explicit = true
"""


@pytest.fixture
def describe(load, channel, index, tmp_path):
    pythons = [package("python", version) for version in ("3.11.1", "3.12.1")]
    write_channel(channel, [*like_conda_forge(), *pythons, package("pip", "26")], ["linux-64"])
    index("six", "1")
    # The cache is no part of the project.
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/CACHEDIR.TAG").touch()

    def describe(text, keys=""):
        (tmp_path / "pyproject.toml").write_text(text)
        return load(
            "software: {channels: ./channel}\n"
            f"environments: {{e: {{file: pyproject.toml, cuda: none, {keys}}}}}"
        )

    return describe


def contents(cluster):
    return kit(locks.for_use(cluster, ["e"], print)["e"], "linux-64")


def wheels(cluster):
    return {entry.name: entry.version for entry in contents(cluster).wheels}


def test_with_no_build_system_it_gives_its_dependencies_alone(describe, tmp_path):
    (tmp_path / "paper.py").touch()
    assert wheels(describe(PROJECT + MORE)) == {"six": "1"}


def test_extras_and_groups_are_taken_when_they_are_named(describe, index):
    for name in ("fast", "linter", "metrics", "plotter"):
        index(name, "1")
    found = wheels(describe(PROJECT + MORE, "extras: all, groups: eval"))
    assert found.keys() == {"six", "fast", "metrics", "plotter"}
    assert locks.inspect(describe(PROJECT + MORE, "extras: all"), "e").status == "stale"


@pytest.mark.parametrize(
    ("environment", "said"),
    [
        ("file: pyproject.toml, extras: gpus", "Did you mean 'gpu'?"),
        ("file: pyproject.toml, groups: evl", "Did you mean 'eval'?"),
        ("pip: six, extras: gpu", "Only a pyproject.toml has extras."),
    ],
)
def test_one_that_the_project_lacks_is_refused(errors, tmp_path, environment, said):
    (tmp_path / "pyproject.toml").write_text(PROJECT + MORE)
    assert said in str(errors(f"environments: {{e: {{cuda: none, {environment}}}}}")[0])


@pytest.mark.parametrize(
    ("saved", "keys", "python"),
    [
        (b"3.11\n", "", "3.11.1"),
        (b"\xef\xbb\xbf# ours\r\ncpython@3.11\r\n", "", "3.11.1"),
        (b"3.11\n", "packages: python=3.12", "3.12.1"),
    ],
)
def test_its_python_version_file_counts(describe, tmp_path, saved, keys, python):
    (tmp_path / ".python-version").write_bytes(saved)
    conda = contents(describe(PROJECT, keys)).conda
    assert {entry.name: entry.version for entry in conda}["python"] == python


def test_its_own_indexes_and_constraints_count(describe, tmp_path):
    for version in ("2", "3"):
        write_wheel(tmp_path / "wheels", "six", version)
    settings = '[tool.uv]\nconstraint-dependencies = ["six<3"]\n'
    settings += '[[tool.uv.index]]\nname = "own"\nurl = "wheels"\nformat = "flat"\n'
    assert wheels(describe(PROJECT + settings)) == {"six": "2"}


def test_an_index_for_another_cuda_counts_only_where_a_source_uses_it(load, errors, tmp_path):
    (tmp_path / "pyproject.toml").write_text(CU121)
    text = "nodes: {g: {hosts: g1, gpus: {model: rtx-5090}}}\nenvironments: {e: {file: pyproject.toml%s}}"
    load(text % "")
    load(text % ", extras: old, cuda: none")
    assert "CUDA 12.1 is older than the rtx-5090" in errors(text % ", extras: old")[0].message


def test_an_edit_gives_a_new_version_from_the_same_lock(describe, tmp_path):
    cluster = describe(BUILD + PROJECT)
    before = contents(cluster)
    assert [(entry.name, entry.version) for entry in before.sources] == [("paper", "1.4")]
    assert [e.name for e in locks.inspect(cluster, "e").lock.wheels("linux-64")] == ["six"]
    (tmp_path / "README.md").write_text("An edit.")
    assert locks.inspect(cluster, "e").status == "current"
    assert contents(cluster).version != before.version


def test_a_jobs_log_gives_no_new_version(describe, tmp_path):
    cluster = describe(BUILD + PROJECT)
    before = contents(cluster).version
    (tmp_path / "train-12.log").write_text("loss 0.1")
    (tmp_path / "train.o13").write_text("loss 0.1")
    assert contents(cluster).version == before
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "sample-1.log").write_text("The project's own.")
    assert contents(cluster).version != before


def test_a_build_sees_the_variables_and_a_pure_one_needs_no_environment(describe, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\n"
        "def build_wheel(folder):\n"
        "    with open(f'{folder}/paper-1.4-py3-none-any.whl', 'w') as wheel:\n"
        "        wheel.write(os.environ['WORD'])\n"
        "    return 'paper-1.4-py3-none-any.whl'\n"
    )
    for word in ("one", "two"):
        cluster = describe(BUILD + PROJECT, f"variables: {{WORD: {word}}}")
        found = contents(cluster)
        building.build(found, request(cluster, "e"), Listener())
        assert cache.path_of(found.download(found.sources[0])).read_text() == word
    assert not (cache.folder() / "builds").exists()


def test_a_lock_that_holds_the_project_as_0_2_0_wrote_it_stays_current(describe, tmp_path):
    cluster = describe(BUILD + PROJECT)
    (tmp_path / ".python-version").write_text("3.12")
    own = contents(cluster).sources[0]
    path = locks.lock_path(cluster, "e")
    lock = yaml.safe_load(path.read_text())
    (tmp_path / ".python-version").write_text("3.11")
    own = own.model_dump(exclude_none=True)
    own["hash"]["sha256"] = sources.digest(tmp_path, request(cluster, "e").ignored)
    lock["package"].append(own)
    # The digest is the one that 0.2.0 gives for this project.
    lock["metadata"]["custom_metadata"] = {"pip": "bd40daf3227e6640"}
    path.write_text(yaml.safe_dump(lock))
    assert locks.inspect(cluster, "e").status == "current"
    assert [entry.name for entry in contents(cluster).sources] == ["paper"]
