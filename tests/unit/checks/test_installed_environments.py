"""`plan` and `env.unchanged` share one guard, which sees what was done to an environment."""

import pytest

from hpcdeploy.agent import install_environment
from hpcdeploy.components.environments import unchanged
from tests.support import run

MODULE = "lib/python3.12/site-packages/pkg/a module.py"
BYTECODE = "lib/python3.12/site-packages/pkg/__pycache__/a.cpython-312.pyc"


@pytest.fixture
def installed(tmp_path):
    for name in (MODULE, BYTECODE, "conda-meta/pkg-1-0.json", install_environment.MARKER):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    install_environment._seal(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("deleted", "said"),
    [
        ([], ""),
        ([BYTECODE], ""),
        ([MODULE], f"changed since it was installed: {MODULE} is gone"),
        # As an earlier release left it.
        ([MODULE, install_environment.FILES], ""),
    ],
)
def test_a_deleted_file_is_seen_and_makes_apply_install_again(installed, deleted, said):
    for name in deleted:
        (installed / name).unlink()
    guard = run("sh", "-ec", unchanged("tools", str(installed)), code=1 if said else 0)
    assert guard.stdout.partition("\n")[0] == said
    assert install_environment._is_changed(installed) == bool(said)
