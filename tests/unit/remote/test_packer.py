import ast
import sys

import pytest

from hpcdeploy.components import desired_state
from hpcdeploy.remote.packer import pack
from tests.support import ROOT, run

AGENT = sorted([*ROOT.glob("hpcdeploy/agent/**/[a-z]*.py"), *ROOT.glob("hpcdeploy/base/[a-z]*.py")])


def test_what_runs_on_hosts_is_python_3_9():
    assert AGENT
    for path in AGENT:
        ast.parse(path.read_text(), str(path), feature_version=(3, 9))


@pytest.mark.parametrize("folder", ["changes", "health", "jobs", "probe", "schedulers", "users"])
def test_a_packed_program_needs_no_installed_package(folder):
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in AGENT
        if path.is_relative_to(ROOT / "hpcdeploy/agent" / folder)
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
