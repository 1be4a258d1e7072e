"""The rendered tree, with nothing of hpcdeploy's around it."""

import os
import re

import pytest

from tests.lab.harness import Lab
from tests.support import BIN, INVENTORIES, ansible_lint, hpcdeploy, needs_root, run

pytestmark = [needs_root, pytest.mark.slow]


def test_ansible_playbook_configures_a_fresh_lab_and_plan_finds_nothing(tmp_path):
    environment = {
        **os.environ,
        "LC_ALL": "C.UTF-8",
        "XDG_CACHE_HOME": str(tmp_path / "empty-cache"),
    }
    with Lab(tmp_path, (INVENTORIES / "lab.yaml").read_text()) as lab:
        hpcdeploy("render", lab.file, "-o", tmp_path / "out")
        ansible_lint(tmp_path / "out/ansible")
        done = run(
            BIN / "ansible-playbook", "site.yml", cwd=tmp_path / "out/ansible", env=environment
        )
        assert not re.search("WARNING|DEPRECATION", done.stderr)
        lab.assert_in_step()
        lab.json("validate", "--strict")
