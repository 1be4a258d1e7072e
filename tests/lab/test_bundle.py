"""A site with no route out."""

import os

import pytest

from tests.lab.harness import SMALL, Lab
from tests.support import NO_ROUTE, checks, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]


def test_a_lab_is_deployed_from_a_bundle_with_no_route_and_an_empty_cache(tmp_path):
    text = SMALL.replace("node[1-3]", "node1")
    text = text[: text.index("scheduler:")] + text[text.index("environments:") :]
    with Lab(tmp_path, text) as lab:
        lab.json("bundle", "-o", tmp_path / "bundle")
        offline = {
            "prefix": NO_ROUTE,
            "env": {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "empty")},
        }
        assert problem(lab.json("apply", code=1, **offline), "download")
        applied = lab.json("apply", "--bundle", tmp_path / "bundle", **offline)
        assert checks(applied, "pass")["env.smoke"] == ["head1", "node1"]
