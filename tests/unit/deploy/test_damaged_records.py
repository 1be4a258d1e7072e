"""A damaged record is named, with a remedy that works."""

import base64
import json
import zlib

import pytest

from hpcdeploy.agent.schedulers.settings import engine
from hpcdeploy.agent.schedulers.settings.sacctmgr import Sacctmgr
from tests.support import problem


def test_an_empty_ownership_record_is_named_and_deleting_it_is_enough(fake):
    site = fake().deployed()
    node = site.hosts["node1"]
    (path,) = node.glob("*/owned/users-*.json")
    node.write(path, "")
    found = problem(site.apply(code=1), "unknown-state")
    assert f"{path} is damaged" in found["message"]
    assert found["remedy"].startswith("Delete it and apply again")
    del node.files[path]
    site.apply()
    assert site.run("plan", "--exit-code")["changes"] == []


@pytest.mark.parametrize("text", ["", '{"format": 1, "made": ["acc', "[]", '{"format": 1}'])
def test_a_damaged_record_of_the_scheduler_is_named_and_is_no_difference(tmp_path, capsys, text):
    (tmp_path / "record.json").write_text(text)
    wanted = base64.b64encode(zlib.compress(json.dumps({"objects": {}}).encode())).decode()
    assert engine.main(Sacctmgr("test"), ["check", str(tmp_path), wanted]) == 2
    assert f"{tmp_path}/record.json is damaged. Delete it" in capsys.readouterr().err
