import pytest

from tests.lab.harness import SMALL, Lab


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """One applied lab for the tests that break something. Each leaves it as it was."""
    with Lab(tmp_path_factory.mktemp("small"), SMALL) as lab:
        lab.applied = lab.json("apply")
        yield lab
