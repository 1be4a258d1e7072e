"""Folders whose owner or mode hpcdeploy sets. One that holds someone's data is never taken over."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Collection, Iterator

from hpcdeploy.agent.changes.steps import Refused, Step


def contents(path: str) -> list[str]:
    """The names in a folder. A new disk and a missing folder have none."""
    return sorted(set(os.listdir(path)) - {"lost+found"}) if os.path.isdir(path) else []


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(ascii, names[:3])) + more


def _refuse_data(path: str, names: list[str], change: str) -> None:
    if names:
        raise Refused(f"{path} holds {some_of(names)}, and would {change}")


def _is_set(path: str, mode: int, uid: int) -> bool:
    found = os.stat(path) if os.path.isdir(path) else None
    return bool(found and (stat.S_IMODE(found.st_mode), found.st_uid) == (mode, uid))


def reserving(path: str, daemon: str, signs: Collection[str]) -> Iterator[Step]:
    """Refuses a daemon's folder that holds files, unless one of the daemon's `signs` is there."""
    if not set(signs).intersection(names := contents(path)):
        _refuse_data(path, names, f"be given to {daemon}")
    return iter(())


def scratch(path: str, on_its_disk: bool, owner: int = 0) -> Iterator[Step]:
    """Open to all users, with a folder `jobs` in which only root makes folders."""
    jobs = f"{path}/jobs"
    if on_its_disk and not os.path.ismount(path):
        # What lies there now says nothing of the disk. The script looks again once it is mounted.
        yield Step("open it to all users once its disk is mounted, if that is empty", "exit 1")
        return
    if os.path.islink(jobs) or os.path.isfile(jobs):
        _refuse_data(path, ["jobs"], "need that name for a folder")
    is_open = _is_set(path, 0o1777, owner)
    if not is_open:
        names = [name for name in contents(path) if name != "jobs"]
        names += [f"jobs/{name}" for name in contents(jobs)]
        _refuse_data(path, names, "be opened to all users")
    if not _is_set(jobs, 0o755, owner):
        _refuse_data(jobs, contents(jobs), "be taken for the folders of jobs")
        command = shlex.join(["install", "-d", "-m", "00755", "-o", str(owner), jobs])
        yield Step("make a folder for jobs", command)
    if not is_open:
        folder = shlex.quote(path)
        yield Step("open it to all users", f"chown {owner} {folder}; chmod 01777 {folder}")
