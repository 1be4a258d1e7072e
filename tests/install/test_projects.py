"""A researcher's repository becomes an image, and versions of an environment come and go."""

import json
import os
import subprocess
import tarfile

import pytest

from hpcdeploy.lab.image import debian_mirror
from tests.channel import package, write_channel
from tests.containers import UNPRIVILEGED
from tests.install.images import apptainer
from tests.install.test_environments import FILE
from tests.support import checks, finding, hpcdeploy, hpcdeploy_json, needs_root, problem, run

pytestmark = pytest.mark.slow

BUILD = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
EXTENSION = """\
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "compiled", -1};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
IMAGE = """\
version: 1
name: paper
os: debian-12
environments:
  paper: {file: pyproject.toml, cuda: none}
images:
  build:
    paper:
      environment: paper
      base: ../base
      packages: [make]
      files: {/opt/app: ./app}
      run: [make -C /opt/app]
"""


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("__", ".")).write_text(text)
    return folder


@needs_root
def test_a_repository_with_git_and_source_dependencies_runs_in_its_image_also_after_an_edit(
    tmp_path,
):
    helper = write(
        tmp_path / "helper",
        pyproject__toml=f'{BUILD}[project]\nname = "helper"\nversion = "1"',
        helper__py="WORD = 'git'",
    )
    commit = "git -c user.name=a -c user.email=a@example.org commit -qam"
    run("sh", "-ec", f"git init -qb main; git add .; {commit} one", cwd=helper)
    setup = (
        "from setuptools import *\nsetup(name='fast', version='2', ext_modules=[Extension('fast', "
        "['fast.c'])])"
    )
    source = write(tmp_path / "fast-2", setup__py=setup, fast__c=EXTENSION)
    needs = [f"helper @ git+file://{helper}@main", "fast"]
    repository = write(
        tmp_path / "repository",
        pyproject__toml=f'{BUILD}[project]\nname = "paper"\nversion = "1"\n'
        'requires-python = "==3.12.*"\n'
        f'dependencies = {json.dumps(needs)}\n[tool.setuptools]\npy-modules = ["paper"]\n'
        '[tool.uv.sources]\nfast = {path = "vendor/fast-2.tar.gz"}\n',
        paper__py="import fast, helper; print(fast.__doc__, helper.WORD, 1)",
        cluster__yaml=IMAGE,
    )
    write(repository / "app", Makefile="made:\n\tpython -c 'import fast' && echo yes > made\n")
    with tarfile.open(write(repository / "vendor") / "fast-2.tar.gz", "w:gz") as archive:
        archive.add(source, "fast-2")
    run("mmdebstrap", "--quiet", "--variant=apt", "bookworm", tmp_path / "base", *debian_mirror())
    run("sh", "-ec", "chown -hR 0:0 .; rm -rf dev/*", cwd=tmp_path / "base")

    def built():
        hpcdeploy(
            "image", "build", "cluster.yaml", "-o", tmp_path, cwd=repository, prefix=UNPRIVILEGED
        )
        script = "python -m paper; cat /opt/app/made"
        return apptainer("exec", tmp_path / "paper.sif", "sh", "-c", script, cwd="/").split()

    assert built() == ["compiled", "git", "1", "yes"]
    bill = json.loads(apptainer("exec", tmp_path / "paper.sif", "cat", "/opt/image/sbom.cdx.json"))
    by_name = {component["name"]: component for component in bill["components"]}
    assert by_name["make"]["purl"].startswith("pkg:deb/debian/make@")
    assert by_name["python"]["licenses"] == [{"license": {"name": "Python-2.0"}}]

    write(repository, paper__py="import fast, helper; print(fast.__doc__, helper.WORD, 2)")
    run("sh", "-ec", f"echo WORD = 0 > helper.py; {commit} two", cwd=helper)
    hpcdeploy("lock", "cluster.yaml", "--check", cwd=repository)
    assert built() == ["compiled", "git", "2", "yes"]


def test_versions_stay_loadable_are_kept_from_pip_and_are_pruned_when_nothing_needs_them(tmp_path):
    numbers = "123456"
    write_channel(
        tmp_path / "channel",
        [package("tool", n, files={"bin/tool": f"#!/bin/sh\necho {n}"}) for n in numbers],
    )
    file = tmp_path / "cluster.yaml"

    def shell(script, **options):
        return run("dash", "-ec", script, cwd=tmp_path / "software", **options)

    for number in numbers:
        more = ", python=3.12, pip" if number == "6" else ""
        file.write_text(FILE.format(environment=f"packages: [tool={number}{more}]"))
        hpcdeploy("lock", file)
        hpcdeploy("apply", file, "--no-validate")
    listed = hpcdeploy_json("env", "show", file, "e")["environments"]
    versions = {own["packages"]["tool"]: own["version"] for own in listed}
    script = (
        f". activate/e-{versions['1']}; tool; . activate/e; tool; deactivate; echo $PATH; "
        "envs/e/current/bin/tool"
    )
    assert shell(script).stdout.split() == ["1", "6", os.environ["PATH"], "6"]

    assert "is locked" in shell(". activate/e; pip install anything", code=1).stderr
    shell("mkdir envs/e/current/lib/python3.12/site-packages/extra-1.dist-info")
    assert (
        "extra-1"
        in finding(hpcdeploy_json("validate", file, "--only", "env", code=1), "env.unchanged")[
            "message"
        ]
    )
    assert (
        "again under the jobs"
        in problem(hpcdeploy_json("apply", file, code=2), "confirm")["message"]
    )
    assert "env.unchanged" in checks(hpcdeploy_json("apply", file, "--yes"), "pass")

    file.write_text(file.read_text().replace("pip]", f"pip], keep: '{versions['1']}'"))
    command = f". activate/e-{versions['2']}; exec sleep 600"
    with subprocess.Popen(["sh", "-c", command], cwd=tmp_path / "software") as job:
        try:
            assert problem(hpcdeploy_json("env", "prune", file, code=2), "confirm")
            hpcdeploy("env", "prune", file, "--yes")
        finally:
            job.kill()
    left = {own["version"] for own in hpcdeploy_json("env", "list", file)["environments"]}
    assert left == {versions[number] for number in "12456"}
