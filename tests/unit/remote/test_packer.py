import ast
import json
import sys

import pytest

from hpcdeploy.components import desired_state
from hpcdeploy.playbooks.tree import whole_tree
from hpcdeploy.remote.packer import _imports, pack, source, unpack
from tests.support import ROOT, run

AGENT = sorted([*ROOT.glob("hpcdeploy/agent/**/[a-z]*.py"), *ROOT.glob("hpcdeploy/base/[a-z]*.py")])


def test_what_runs_on_hosts_is_python_3_9():
    assert AGENT
    for path in AGENT:
        ast.parse(path.read_text(), str(path), feature_version=(3, 9))


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def code_of(text):
    """Without docstrings, and without the `...` that may take their place."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(getattr(node, "body", None), list):
            node.body = [
                statement
                for statement in node.body
                if not (isinstance(statement, ast.Expr) and type(statement.value) is ast.Constant)
            ]
    return ast.dump(tree)


def test_packing_drops_comments_and_docstrings_and_changes_no_code():
    for path in AGENT:
        packed = source(module_of(path))
        assert code_of(packed) == code_of(path.read_text()), path
        assert ast.get_docstring(ast.parse(packed)) is None, path
        # The program holds it as JSON, and reads that as Python.
        assert ast.literal_eval(json.dumps(packed)) == packed, path
    assert "# " not in source("hpcdeploy.base.outcome")


def test_a_program_has_every_module_that_python_would_import():
    known = set(map(module_of, AGENT))
    for path in AGENT:
        named = set()
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom):
                named |= {node.module, *(f"{node.module}.{one.name}" for one in node.names)}
        assert set(_imports(module_of(path))) == named & known, path


def test_a_program_is_taken_apart_and_put_together_again():
    text = f"#!/bin/sh\n{pack('hpcdeploy.base.outcome')}main()\n"
    before, modules, after = unpack(text)
    assert {"hpcdeploy.base.outcome", "hpcdeploy.base.problems"} <= set(modules)
    assert before + json.dumps(list(modules.values())) + after == text
    assert unpack("modules = zip([], [])") is None


def test_a_tree_holds_each_module_once_as_a_file(load):
    nodes = "nodes: {a: {hosts: a, roles: [controller]}, b: {hosts: b, cpus: 1, scratch: /s}}"
    cluster = load(f"os: debian-12\n{nodes}\nscheduler: {{accounts: {{vision: {{}}}}}}")
    files = whole_tree(cluster, desired_state(cluster, {}, cluster.hosts.values())).files
    holders = [name for name, content in files.items() if b"class Step(NamedTuple)" in content]
    assert holders == ["files/hpcdeploy/agent/changes/steps.py"]


@pytest.mark.parametrize("folder", ["changes", "health", "jobs", "probe", "schedulers", "users"])
def test_a_packed_program_needs_no_installed_package(folder):
    modules = [
        module_of(path) for path in AGENT if path.is_relative_to(ROOT / "hpcdeploy/agent" / folder)
    ]
    program = pack(*modules) + "print(hasattr(sys.modules['hpcdeploy'], '__file__'))"
    assert run(sys.executable, "-IS", "-", input=program).stdout == "False\n"


def test_the_program_for_accounts_runs_as_it_is_installed(load, tmp_path):
    nodes = "nodes: {a: {hosts: a, roles: [controller, compute], cpus: 1}}"
    cluster = load(f"os: debian-12\n{nodes}\nscheduler: {{accounts: {{vision: {{}}}}}}")
    parts = desired_state(cluster, {}, cluster.hosts.values())
    (guard,) = [r.guard for part in parts for r in part.resources if r.name == "accounts"]
    done = run("sh", "-ec", guard, code=1)
    assert ("create account vision" in done.stdout, done.stderr) == (True, "")
