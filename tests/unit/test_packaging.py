import tomllib

from tests.support import ROOT


def test_a_wheel_gets_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (path.parent.relative_to(ROOT) for path in ROOT.glob("hpcdeploy/**/__init__.py"))
    assert {".".join(folder.parts) for folder in folders} <= set(listed)
