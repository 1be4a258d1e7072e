"""hpcdeploy installed away from the checkout, and used by an ordinary user who activates nothing."""

import json
import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import checks, run, snapshot


@pytest.fixture
def home():
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="hpcdeploy-user-") as folder:
        yield Path(folder)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_init_then_apply_gives_a_working_pytorch(source, home, tmp_path):
    requirement = f"git+file://{snapshot(tmp_path)}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path)
        (requirement,) = tmp_path.glob("dist/*.whl")
    # Root's own Python may lie where other users cannot read it.
    python = shutil.which("python3.11", path=os.defpath) if os.getuid() == 0 else None
    run(python or sys.executable, "-m", "venv", "--without-pip", home / "venv")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "venv/bin/python",
        "install",
        "--quiet",
        requirement,
    )

    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SSL_") or "proxy" in name.lower()
    }
    options = {"cwd": home, "env": {"PATH": os.defpath, "HOME": str(home), **inherited}}
    if os.getuid() == 0:
        user = pwd.getpwnam("nobody")
        os.chown(home, user.pw_uid, user.pw_gid)
        options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    command = home / "venv/bin/hpcdeploy"
    run(command, "init", **options)
    document = json.loads(run(command, "apply", "cluster.yaml", "--json", **options).stdout)

    assert checks(document, "pass").keys() >= {
        "host.os",
        "host.cpus",
        "host.memory",
        "env.smoke",
        "mpi.allreduce",
    }
    compute = "python -c 'import torch; print(torch.arange(5).sum().item())'"
    assert (
        run("sh", "-c", f". ~/.local/share/hpcdeploy/activate/torch && {compute}", **options).stdout
        == "10\n"
    )
    run(command, "plan", "cluster.yaml", "--exit-code", **options)
