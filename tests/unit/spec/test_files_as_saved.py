"""A file as people save it gives what a clean one gives."""

import json
from pathlib import Path

import pytest

from hpcdeploy.agent.probe.system import ReadFile
from hpcdeploy.base.problems import BadInput
from hpcdeploy.checks.store import evidence
from hpcdeploy.envs.readers import environment_file
from hpcdeploy.spec import loader
from hpcdeploy.spec.text import read_text

PROJECT = '[project]\nname = "paper"\nrequires-python = ">=3.11"\ndependencies = ["six==1.17"]\n'
CONDA = "channels: [c]\ndependencies: [python>=3.11, pip: [six==1.17]]\n"
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "latin-1"]


@pytest.fixture
def environment(tmp_path, load):
    def environment(name, text, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        cluster = load(f"os: debian-12\nenvironments: {{e: {{file: {name}, cuda: none}}}}")
        return environment_file.of(cluster, "e")

    return environment


@pytest.mark.parametrize("encoding", ["utf-8", *ENCODINGS])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.TXT", "six==1.17\n"),
        ("pyproject.TOML", PROJECT),
        ("pyproject.toml", PROJECT),
        ("environment.YML", CONDA),
    ],
)
def test_an_environments_file_is_read_in_any_case_and_encoding(environment, name, text, encoding):
    file = environment(name, f"# José's\r\n{text}", encoding)
    assert [line.text for line in file.pip.requirements] == ["six==1.17"]
    assert file.problems == []
    # Either uv reads the file, or it is told what the file lists.
    if project := file.pip.project:
        assert bool(project.file) == bool(project.implied)
        assert bool(project.file) == (name == "pyproject.toml" and "utf-8" in encoding)


def test_a_project_that_its_own_build_could_not_read_is_refused(environment):
    with pytest.raises(BadInput, match=r"only a file named pyproject\.toml"):
        environment("pyproject.TOML", f"{PROJECT}[build-system]\nrequires = []\n")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_cluster_file_is_read_in_any_encoding(tmp_path, encoding):
    path = tmp_path / "cluster.yaml"
    path.write_text("version: 1\nname: atlas  # café\n", encoding)
    assert loader.load(path)[0].name == "atlas"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_reads_the_same_on_a_host_as_here(tmp_path, encoding):
    path = tmp_path / "slurm.conf"
    path.write_text("ClusterName=atlas\n# café\n", encoding)
    assert ReadFile(str(path), with_text=True).answer().text == read_text(path)
    assert read_text(path).startswith("ClusterName=atlas\n# caf")


def test_evidence_is_read_as_powershell_saves_it(tmp_path):
    stored = {"format": 1, "cluster": "c", "level": "quick", "only": [], "user": None, "hosts": []}
    (tmp_path / "e.json").write_text(json.dumps(stored), "utf-16")
    assert evidence.read(tmp_path / "e.json").cluster == "c"


def test_evidence_that_never_ends_is_refused_with_the_limit(monkeypatch):
    monkeypatch.setattr(evidence, "MAX_BYTES", 2**20)
    with pytest.raises(BadInput, match=r"/dev/zero.*larger than 1 MiB"):
        evidence.read(Path("/dev/zero"))


def poetry(python):
    return f'[build-system]\nrequires = []\n[tool.poetry.dependencies]\npython = "{python}"\n'


@pytest.mark.parametrize(
    ("typed", "spec"),
    [
        ("^3.11", "python <4,>=3.11"),
        ("~3.11.2", "python <3.12,>=3.11.2"),
        ("3.12.*", "python 3.12.*"),
        ("3.12", "python 3.12.*"),
        (">= 3.10, <3.13", "python <3.13,>=3.10"),
        (">=3.10 <3.13", "python <3.13,>=3.10"),
        ("*", "python"),
    ],
)
def test_poetrys_range_for_python_is_used(environment, typed, spec):
    file = environment("pyproject.toml", poetry(typed))
    assert [package.spec for package in file.conda] == [spec]


def test_a_range_of_poetrys_that_pip_cannot_write_is_named(environment):
    (problem,) = environment("pyproject.toml", poetry("~3.9 || ^3.11")).problems
    assert (problem.line, problem.severity) == (4, "warning")
    assert "is not read" in problem.message
