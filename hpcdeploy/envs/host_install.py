"""Installs one environment on a host with no network. Runs there, with the system's Python (3.9 or later).

It lies in a folder with the packages and manifest.json. The environment counts as installed only once the marker is
written, which is after its smoke tests have passed; what a killed run left is thrown away.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

MARKER = "etc/hpcdeploy/installed"
_ACTIVATE = 'for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ ! -e "$script" ] || . "$script"; done >&2'


def main(staging: Path, prefix: Path) -> None:
    os.umask(0o022)
    # Hosts may share a prefix that the cluster file does not declare as shared. One installs, and the rest wait.
    with (prefix.parent / ".lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Lustre can be mounted without locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / MARKER).exists():
            _install(staging, prefix)


def _install(staging: Path, prefix: Path) -> None:
    manifest = json.loads((staging / "manifest.json").read_text("utf-8"))
    for name, digest in manifest["sha256"].items():
        _verify(staging / name, digest)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        _link_packages(staging, manifest["installer"], manifest["packages"], prefix)
        environment = _record_activation(prefix)
        if (prefix / "bin/python").exists():
            for test, *arguments in manifest["smoke"]:
                _run("the smoke test", [str(prefix / "bin/python"), str(staging / test), *arguments], environment)
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    (prefix / MARKER).touch()
    shutil.rmtree(staging)


def _verify(path: Path, expected: str) -> None:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    if digest.hexdigest() != expected:
        path.unlink()
        sys.exit(f"{path.name} does not have the sha256 in the lock")


def _link_packages(staging: Path, installer: str, packages: list[str], prefix: Path) -> None:
    root = staging / "root"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    with tarfile.open(staging / installer) as archive:
        program = archive.extractfile("bin/micromamba")
        (root / "micromamba").write_bytes(program.read() if program else b"")
    (root / "micromamba").chmod(0o755)
    (root / "explicit.txt").write_text("\n".join(["@EXPLICIT", *((staging / name).as_uri() for name in packages), ""]))
    command = [
        str(root / "micromamba"),
        "create",
        "--yes",
        "--quiet",
        "--offline",
        "--no-rc",
        "--root-prefix",
        str(root),
    ]
    # Its own home, so that it neither reads nor writes the caller's conda files.
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(root), "LC_ALL": "C.UTF-8"}
    _run("micromamba", [*command, "--prefix", str(prefix), "--file", str(root / "explicit.txt")], environment)


def _record_activation(prefix: Path) -> dict[str, str]:
    """Run the packages' activation scripts once, under bash, and keep their effect as plain data for any shell."""
    before = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "CONDA_PREFIX": str(prefix), "PYTHONNOUSERSITE": "1"}
    output = _run("activation", ["bash", "-c", f"{_ACTIVATE}; env -0"], before)
    after = dict(entry.split("=", 1) for entry in output.split("\0") if entry)
    rows, lines = [], []
    for name, value in sorted(after.items()):
        if name in ("_", "PWD", "OLDPWD", "SHLVL") or "BACKUP" in name or "\n" in value:
            continue
        if name.endswith("PATH"):
            if value := ":".join(part for part in value.split(":") if part not in ("", "/usr/bin", "/bin")):
                rows.append(f"prepend\t{name}\t{value}\n")
                lines.append(f'export {name}={shlex.quote(value)}"${{{name}:+:${name}}}"\n')
        else:
            rows.append(f"set\t{name}\t{value}\n")
            lines.append(f"export {name}={shlex.quote(value)}\n")
    folder = (prefix / MARKER).parent
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "variables.tsv").write_text("".join(rows), "utf-8")
    (folder / "variables.sh").write_text("".join(lines), "utf-8")
    return after


def _run(what: str, command: list[str], environment: dict[str, str]) -> str:
    done = subprocess.run(command, env=environment, cwd="/", capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        sys.exit(f"{what} failed with status {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


if __name__ == "__main__":
    main(Path(__file__).parent, Path(sys.argv[1]))
