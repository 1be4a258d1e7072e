import pytest

from tests.lab.harness import SMALL, Lab


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """One applied lab for the tests that break something. Each leaves it as it was."""
    # Its tests break hosts, which healing would keep drained into the next test.
    text = SMALL.replace("scheduler:\n", "scheduler:\n  health_check: off\n")
    with Lab(tmp_path_factory.mktemp("small"), text) as lab:
        lab.applied = lab.json("apply")
        yield lab


@pytest.fixture(autouse=True)
def _mended_after_a_failure(request):
    """So that one failure in the shared lab does not fail every test after it."""
    lab = request.getfixturevalue("small") if "small" in request.fixturenames else None
    failed = request.session.testsfailed
    yield
    if lab and request.session.testsfailed > failed:
        lab.apply("--yes", code=None)
