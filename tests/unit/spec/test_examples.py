"""The files in inventories/. Their hosts are not ours, so every command here runs where there is no
route.
"""

import json
import re

import jsonschema
import pytest
import yaml

from tests.support import INVENTORIES, NO_ROUTE, ansible_lint, hpcdeploy, hpcdeploy_json

SUMMARIES = {
    "atlas": {
        "hosts": 68,
        "compute_nodes": 66,
        "gpus": 520,
        "partitions": {"train": 64, "debug": 2},
    },
    "images": {"hosts": 0, "compute_nodes": 0, "gpus": 0, "partitions": {}},
    "lab": {"hosts": 4, "compute_nodes": 3, "gpus": 0, "partitions": {"batch": 3}},
    "local": {"hosts": 1, "compute_nodes": 1, "gpus": 0, "partitions": {}},
    "rental": {"hosts": 33, "compute_nodes": 32, "gpus": 256, "partitions": {"main": 32}},
}
NAMES = sorted(path.stem for path in INVENTORIES.glob("*.yaml"))


@pytest.mark.parametrize("name", NAMES)
def test_it_lints_clean(name):
    document = hpcdeploy_json("lint", INVENTORIES / f"{name}.yaml", prefix=NO_ROUTE)
    assert (document["problems"], document["summary"]) == ([], SUMMARIES[name])


def test_the_schema_accepts_them_and_refuses_an_unknown_key():
    validator = jsonschema.Draft202012Validator(json.loads(hpcdeploy("schema").stdout))
    validator.check_schema(validator.schema)
    for name in NAMES:
        validator.validate(yaml.safe_load((INVENTORIES / f"{name}.yaml").read_text()))
    assert not validator.is_valid(
        {"version": 1, "name": "x", "nodes": {"a": {"hosts": "a", "cpu": 2}}}
    )


def with_local_channel(name, tmp_path):
    # With no route, the locks come from a channel on disk.
    text = (INVENTORIES / f"{name}.yaml").read_text()
    prefix = re.search(r"prefix: [^}\n]+", text)
    text = re.sub(r"(?m)^software:.*\n(  .*\n)*", "", text)
    file = tmp_path / "cluster.yaml"
    file.write_text(f"{text}\nsoftware: {{channels: ./channel, {prefix[0] if prefix else ''}}}\n")
    return file


@pytest.mark.parametrize("name", NAMES)
def test_it_renders_the_same_bytes_twice(name, tmp_path, channel):
    file = with_local_channel(name, tmp_path)
    trees = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        hpcdeploy("render", file, "-o", folder, prefix=NO_ROUTE)
        trees.append(
            {
                path.relative_to(folder): path.read_bytes()
                for path in folder.rglob("*")
                if path.is_file()
            }
        )
    assert trees[0] == trees[1]
    assert len(list(folder.glob("locks/*.conda-lock.yml"))) == len(
        yaml.safe_load(file.read_text())["environments"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_its_tree_passes_ansible_lint(name, tmp_path, channel):
    hpcdeploy("render", with_local_channel(name, tmp_path), "-o", tmp_path / "out", prefix=NO_ROUTE)
    ansible_lint(tmp_path / "out/ansible")


def test_apply_refuses_managed_nodes_under_an_unmanaged_controller(write):
    nodes = (
        "nodes: {head: {hosts: h1, roles: [controller], manage: []}, compute: {hosts: c1, cpus: 1}}"
    )
    document = hpcdeploy_json(
        "apply", write(f"os: debian-12\n{nodes}\nscheduler: {{}}"), prefix=NO_ROUTE, code=2
    )
    assert [(problem["code"], problem["path"]) for problem in document["problems"]] == [
        ("unsupported", "nodes.compute")
    ]
    assert document["unreachable"] == []
