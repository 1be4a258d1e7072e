import textwrap
from pathlib import Path

import pytest

from hpcdeploy.base.problems import BadInput
from hpcdeploy.spec import loader
from tests.channel import like_conda_forge, write_channel

HEADER = "version: 1\nname: test\n"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # An index with nothing in it, so that no test asks PyPI for a recipe's wheels.
    monkeypatch.setenv("UV_DEFAULT_INDEX", Path(__file__).parent.as_uri())


@pytest.fixture
def write(tmp_path):
    """Writes a cluster file. Its text starts on line 3, after `version` and `name`."""

    def write(text):
        path = tmp_path / "cluster.yaml"
        path.write_text(HEADER + textwrap.dedent(text).lstrip("\n"))
        return path

    return write


@pytest.fixture
def load(write):
    return lambda text: loader.load(write(text))[0]


@pytest.fixture
def errors(write):
    def errors(text):
        with pytest.raises(BadInput) as refused:
            loader.load(write(text))
        return [problem for problem in refused.value.problems if problem.severity == "error"]

    return errors


@pytest.fixture
def channel(tmp_path):
    return write_channel(tmp_path / "channel", like_conda_forge())


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Makes empty simulated hosts for a whole cluster file. See tests/fake."""
    from tests.fake.site import CLUSTER, FakeSite

    def fake(text=CLUSTER):
        path = tmp_path / "cluster.yaml"
        path.write_text(text)
        return FakeSite(path, monkeypatch)

    return fake
