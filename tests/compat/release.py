"""An earlier commit of hpcdeploy, as a command that tests can run."""

import os
import sys

import pytest

from tests.support import ROOT, run


def install(commit, folder):
    """Gives the variables with which `hpcdeploy` is that commit's."""
    if run("git", "cat-file", "-e", commit, cwd=ROOT, code=None).returncode:
        pytest.skip(f"this clone lacks the commit {commit}")
    run("git", "archive", "-o", folder / "release.tar", "--prefix=release/", commit, cwd=ROOT)
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "release")
    run(*pip, folder / "release.tar")
    return os.environ | {"PYTHONPATH": str(folder / "release")}
