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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpcdeploy.agent import reuse_environment

MARKER = "etc/hpcdeploy/installed"
CONTENTS = "etc/hpcdeploy/contents"
# In the environment's folder, it prints the packages that are there.
LIST_CONTENTS = "LC_ALL=C ls -d conda-meta/*.json lib/python3.*/site-packages/*-info 2>/dev/null"
FILES = "etc/hpcdeploy/files"
# It reads only folders, and so is quick on a shared file system. Python adds and replaces bytecode.
_LIST_FILES = (
    r"find . \( -name __pycache__ -o -path ./etc/hpcdeploy \) -prune -o -print | LC_ALL=C sort"
)
# In the environment's folder, it prints the files that were installed and are gone.
LIST_MISSING = f"[ ! -e {FILES} ] || {_LIST_FILES} | LC_ALL=C comm -13 - {FILES}"
_REUSE = "reuse.json"
_REFUSAL = (
    "This environment is locked. Add the package to the cluster file, or make a venv on top of it: "
    "python -m venv --system-site-packages FOLDER"
)


def main(staging: Path, prefix: Path, *options: str) -> None:
    """With --reuse, it only prints the packages that need not be sent."""
    os.umask(0o022)
    if "--reuse" in options:
        packages = json.loads((staging / "manifest.json").read_text("utf-8"))["packages"]
        earlier, kept = reuse_environment.choose(prefix, packages) or ("", [])
        (staging / _REUSE).write_text(json.dumps([str(earlier), kept]))
        print("\n".join(kept))
        return
    # Hosts may share a prefix that the cluster file does not declare as shared. One installs, and
    # the rest wait.
    with (prefix.parent / ".lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Lustre can be mounted without locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / CONTENTS).exists() and _is_changed(prefix):
            # It holds someone's work, so it stays until `env prune`.
            prefix.rename(f"{prefix}-changed-{int(time.time())}")
        if not (prefix / MARKER).exists():
            _install(staging, prefix)


def _install(staging: Path, prefix: Path) -> None:
    manifest = json.loads((staging / "manifest.json").read_text("utf-8"))
    earlier, kept = "", []
    if (staging / _REUSE).exists():
        earlier, kept = json.loads((staging / _REUSE).read_text())
    for name, digest in manifest["sha256"].items():
        if name not in kept:
            _verify(staging / name, digest)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        with ThreadPoolExecutor(1) as aside:
            unpacked = aside.submit(unpack_installer, staging / manifest["installer"], staging)
            linked = reuse_environment.clone(Path(earlier), prefix, kept) if kept else set()
            unpacked.result()
        (staging / "kept.txt").write_text("".join(f"{name}\n" for name in kept))
        _run(
            "the install", ["bash", str(staging / "install.sh"), str(staging), str(prefix)], staging
        )
        if (prefix / "bin/python").exists():
            _smoke_test(staging, prefix, manifest["smoke"])
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    _seal(prefix)
    reuse_environment.write_record(prefix, manifest["packages"], linked)
    (prefix / MARKER).touch()
    shutil.rmtree(staging)


def _smoke_test(staging: Path, prefix: Path, tests: list[str]) -> None:
    # On the CPU: the host that writes a shared prefix may have no GPU. `validate` uses the GPUs.
    script = '. "$0/etc/hpcdeploy/variables.sh" && exec "$0/bin/python" "$1" cpu'

    def run(test: str) -> None:
        _run("the smoke test", ["sh", "-c", script, str(prefix), str(staging / test)], staging)

    # Together, since each spends most of its time on importing the same framework.
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, tests))


def _listed(script: str, prefix: Path) -> bytes:
    return subprocess.run(["sh", "-c", script], cwd=prefix, capture_output=True).stdout


def _is_changed(prefix: Path) -> bool:
    has_others = (prefix / CONTENTS).read_bytes() != _listed(LIST_CONTENTS, prefix)
    return has_others or bool(_listed(LIST_MISSING, prefix))


def _seal(prefix: Path) -> None:
    """pip, uv and conda heed these marks, even for root."""
    for library in prefix.glob("lib/python3.*/os.py"):
        library.with_name("EXTERNALLY-MANAGED").write_text(
            f"[externally-managed]\nError={_REFUSAL}\n"
        )
    (prefix / "conda-meta/frozen").write_text(json.dumps({"message": _REFUSAL}))
    (prefix / CONTENTS).write_bytes(_listed(LIST_CONTENTS, prefix))
    (prefix / FILES).write_bytes(_listed(_LIST_FILES, prefix))
    subprocess.run(
        ["find", str(prefix), "-type", "f", "-perm", "/222", "-exec", "chmod", "a-w", "{}", "+"],
        check=True,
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
