"""A lab's cgroups. Every process of a lab starts inside them, so they are also its list of processes."""

import contextlib
import os
import shlex
import signal
import time
from pathlib import Path

from hpcdeploy.problems import Failure, Problem

_ROOT = Path("/sys/fs/cgroup")


def trees(lab: str) -> list[Path]:
    """One for each hierarchy that systemd uses. The first is the one to read."""
    roots = [_ROOT] if (_ROOT / "cgroup.controllers").exists() else [_ROOT / "systemd", _ROOT / "unified"]
    return [root / f"hpcdeploy-{lab}" for root in roots if root.exists()]


def join_script(lab: str, member: str) -> str:
    """Shell lines that move the shell into the member's cgroup."""
    folders = [shlex.quote(str(tree / member)) for tree in trees(lab)]
    return "".join(f"mkdir -p {folder}; echo $$ > {folder}/cgroup.procs\n" for folder in folders)


def processes(lab: str, member: str = "") -> list[int]:
    found: list[int] = []
    for folder, _, _ in os.walk(trees(lab)[0] / member):
        with contextlib.suppress(OSError):
            found += map(int, Path(folder, "cgroup.procs").read_text().split())
    return found


def first_process(lab: str, member: str) -> int | None:
    """The member's process that is number 1 in its own namespace."""
    for pid in processes(lab, member):
        with contextlib.suppress(OSError):
            ids = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line[:6] == "NSpid:")
            if ids.endswith("\t1"):
                return pid
    return None


def destroy(lab: str, member: str = "") -> None:
    """Kill every process, then remove the cgroups."""
    deadline = time.monotonic() + 30
    while any((tree / member).exists() for tree in trees(lab)):
        for pid in processes(lab, member):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for tree in trees(lab):
            for folder, _, _ in os.walk(tree / member, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        if time.monotonic() > deadline:
            message = f"These processes of the lab do not end: {processes(lab, member)}."
            raise Failure(Problem("lab", message, "Look for a hung mount, and run `lab down` again."))
        time.sleep(0.05)
