import ast
import sys

import pytest

from hpcdeploy.remote.packer import pack
from tests.support import ROOT, run

AGENT = sorted((ROOT / "hpcdeploy/agent").rglob("[a-z]*.py"))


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
