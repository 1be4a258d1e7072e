"""Installs one environment on a host with no network. Runs there, with the system's Python (3.9 or
later).

It lies in a folder with the packages, install.sh and manifest.json. The environment counts as
installed only once the marker is written, which is after its smoke tests have passed; what a killed
run left is thrown away.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

MARKER = "etc/hpcdeploy/installed"
CONTENTS = "etc/hpcdeploy/contents"
# In the environment's folder, it prints the packages that are there.
LIST_CONTENTS = "LC_ALL=C ls -d conda-meta/*.json lib/python3.*/site-packages/*-info 2>/dev/null"
_REFUSAL = (
    "This environment is locked. Add the package to the cluster file, or make a venv on top of it: "
    "python -m venv --system-site-packages FOLDER"
)


def main(staging: Path, prefix: Path) -> None:
    os.umask(0o022)
    # Hosts may share a prefix that the cluster file does not declare as shared. One installs, and
    # the rest wait.
    with (prefix.parent / ".lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Lustre can be mounted without locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / CONTENTS).exists() and (prefix / CONTENTS).read_text() != _contents(prefix):
            # It holds someone's work, so it stays until `env prune`.
            prefix.rename(f"{prefix}-changed-{int(time.time())}")
        if not (prefix / MARKER).exists():
            _install(staging, prefix)


def _install(staging: Path, prefix: Path) -> None:
    manifest = json.loads((staging / "manifest.json").read_text("utf-8"))
    for name, digest in manifest["sha256"].items():
        _verify(staging / name, digest)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        unpack_installer(staging / manifest["installer"], staging)
        _run(
            "the install", ["bash", str(staging / "install.sh"), str(staging), str(prefix)], staging
        )
        if (prefix / "bin/python").exists():
            # On the CPU: the host that writes a shared prefix may have no GPU. `validate` uses the
            # GPUs.
            script = '. "$0/etc/hpcdeploy/variables.sh" && exec "$0/bin/python" "$1" cpu'
            for test in manifest["smoke"]:
                _run(
                    "the smoke test",
                    ["sh", "-c", script, str(prefix), str(staging / test)],
                    staging,
                )
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    _seal(prefix)
    (prefix / MARKER).touch()
    shutil.rmtree(staging)


def _contents(prefix: Path) -> str:
    return subprocess.run(
        ["sh", "-c", LIST_CONTENTS], cwd=prefix, capture_output=True, text=True
    ).stdout


def _seal(prefix: Path) -> None:
    """pip, uv and conda heed these marks, even for root."""
    for library in prefix.glob("lib/python3.*/os.py"):
        library.with_name("EXTERNALLY-MANAGED").write_text(
            f"[externally-managed]\nError={_REFUSAL}\n"
        )
    (prefix / "conda-meta/frozen").write_text(json.dumps({"message": _REFUSAL}))
    (prefix / CONTENTS).write_text(_contents(prefix))
    subprocess.run(
        ["find", str(prefix), "-type", "f", "-exec", "chmod", "a-w", "{}", "+"], check=True
    )


def _verify(path: Path, expected: str) -> None:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    if digest.hexdigest() != expected:
        path.unlink()
        sys.exit(f"{path.name} does not have the sha256 in the lock")


def unpack_installer(package: Path, folder: Path) -> None:
    with tarfile.open(package) as archive:
        # In order, since going back in a compressed archive means reading it again.
        program = next(
            (archive.extractfile(member) for member in archive if member.name == "bin/micromamba"),
            None,
        )
        (folder / "micromamba").write_bytes(program.read() if program else b"")
    (folder / "micromamba").chmod(0o755)


def _run(what: str, command: list[str], home: Path) -> None:
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(home)}
    done = subprocess.run(
        command, env=environment, cwd="/", capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode:
        sys.exit(
            f"{what} failed with status {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}"
        )


if __name__ == "__main__":
    main(Path(__file__).parent, Path(sys.argv[1]))
