"""A lab's cgroups. Every process of a lab starts inside them, so they are also its list of
processes.
"""

import contextlib
import os
import shlex
import signal
import time
from pathlib import Path

from hpcdeploy.base.problems import Failure, Problem

_ROOT = Path("/sys/fs/cgroup")


def trees(lab: str) -> list[Path]:
    """One for each hierarchy that systemd uses. The first is the one to read."""
    roots = (
        [_ROOT]
        if (_ROOT / "cgroup.controllers").exists()
        else [_ROOT / "systemd", _ROOT / "unified"]
    )
    return [root / f"hpcdeploy-{lab}" for root in roots if root.exists()]


def join_script(lab: str, member: str) -> str:
    """Shell lines that move the shell into the member's cgroup."""
    folders = [shlex.quote(str(tree / member)) for tree in trees(lab)]
    return "".join(f"mkdir -p {folder}; echo $$ > {folder}/cgroup.procs\n" for folder in folders)


def processes(lab: str, member: str = "") -> list[int]:
    found: list[int] = []
    for folder, _, _ in os.walk(trees(lab)[0] / member):
        with contextlib.suppress(OSError):
            # A process of a PID namespace that cannot be seen from here is listed as 0, which
            # kill() takes for our own.
            found += filter(None, map(int, Path(folder, "cgroup.procs").read_text().split()))
    return found


def first_process(lab: str, member: str) -> int | None:
    """The member's process that is number 1 in its own namespace."""
    return next(
        (pid for pid in processes(lab, member) if _status(pid, "NSpid").endswith("\t1")), None
    )


def freeze(lab: str, member: str, frozen: bool) -> None:
    """Frozen processes can still be killed."""
    with contextlib.suppress(FileNotFoundError):
        (trees(lab)[-1] / member / "cgroup.freeze").write_text(str(int(frozen)))


def is_frozen(lab: str, member: str) -> bool:
    state = trees(lab)[-1] / member / "cgroup.freeze"
    return state.exists() and state.read_text().strip() == "1"


def destroy(lab: str, member: str = "") -> None:
    """Kill every process, wait for them to end, and remove the cgroups."""
    deadline = time.monotonic() + 60
    dying: set[int] = set()
    # A process leaves its cgroup before it has let go of its namespaces.
    while (dying := set(filter(_is_alive, dying))) or any(
        (tree / member).exists() for tree in trees(lab)
    ):
        if time.monotonic() > deadline:
            message = f"These processes of the lab do not end: {sorted(dying)}."
            raise Failure(
                Problem("lab", message, "Look for a hung mount, and run `lab down` again.")
            )
        for pid in processes(lab, member):
            dying.add(pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for tree in trees(lab):
            for folder, _, _ in os.walk(tree / member, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        time.sleep(0.05)


def _is_alive(pid: int) -> bool:
    return _status(pid, "State")[:1] not in ("", "Z", "X")


def _status(pid: int, key: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{key}:"):
                return line.partition(":")[2].strip()
    return ""
