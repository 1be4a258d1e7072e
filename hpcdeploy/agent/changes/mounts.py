"""Mounts a file system and keeps it in fstab.

It formats only what is blank, and hides nothing, unless the admin agrees.
"""

from __future__ import annotations

import glob
import json
import os
import pwd
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from hpcdeploy.agent.changes.folders import contents, some_of
from hpcdeploy.agent.changes.steps import Refused, Step, call, output, text_of, writing

FSTAB = "/etc/fstab"
# An option that mount ignores. It marks the lines that are ours.
MARK = "x-hpcdeploy"
# The options that a mount can take while it is in use.
_LIVE_FLAGS = ("nosuid", "nodev")
# Reading a whole disk would take hours. Its two ends are read, and samples between them.
_END_BYTES = 16 * 2**20
_SAMPLE_BYTES = 2**16
_SAMPLES = 512


class Mount(NamedTuple):
    path: str
    source: str
    kind: str
    options: str
    # Whether `source` is a disk. fstab then names it by its UUID.
    disk: bool = False


class _Mounted(NamedTuple):
    source: str
    device: str
    # Those of this one mount, such as `ro` and `nosuid`.
    flags: list[str]


def _mounted(path: str) -> _Mounted | None:
    """From the kernel's table, which a dead server cannot hang."""
    rows = [line.split() for line in (text_of("/proc/self/mountinfo") or "").splitlines()]
    found = [
        _Mounted(row[row.index("-") + 2], row[2], row[5].split(","))
        for row in rows
        if row[4] == path and "autofs" not in row
    ]
    return found[-1] if found else None


def _is_it(mount: Mount, found: _Mounted) -> bool:
    if mount.disk:
        number = os.stat(mount.source).st_rdev if os.path.exists(mount.source) else 0
        return found.device == f"{os.major(number)}:{os.minor(number)}"
    if mount.kind == "none":
        return os.path.exists(mount.source) and os.path.samefile(mount.source, mount.path)
    return found.source.rstrip("/") == mount.source.rstrip("/")


def _is_blank(path: str) -> bool:
    """A new or trimmed disk reads as zeros or as ones."""
    with open(path, "rb") as disk:
        size = disk.seek(0, os.SEEK_END)
        places = [(0, _END_BYTES), (max(size - _END_BYTES, 0), _END_BYTES)]
        places += [(size * index // _SAMPLES, _SAMPLE_BYTES) for index in range(_SAMPLES)]
        for start, length in places:
            disk.seek(start)
            data = disk.read(length)
            if data.count(0) + data.count(255) < len(data):
                return False
    return True


def _formatting(mount: Mount) -> Iterator[Step]:
    if not os.path.exists(mount.source):
        # An iSCSI volume appears once the host has logged in, and the script looks again then.
        yield Step(
            f"{mount.source} is not there yet; it is formatted only if it is blank", "exit 1"
        )
        return
    # wipefs finds nothing on a disk that cannot be read, either.
    with open(mount.source, "rb") as disk:
        disk.read(2**20)
    listed = output("wipefs", "--no-act", "--json", mount.source)
    found = sorted({entry["type"] for entry in json.loads(listed or "{}").get("signatures", [])})
    device = os.path.basename(os.path.realpath(mount.source))
    if holders := glob.glob(f"/sys/class/block/{device}/holders/*"):
        raise Refused(f"{mount.source} is in use by {os.path.basename(holders[0])}")
    if not found:
        script = shlex.join([f"mkfs.{mount.kind}", mount.source])
        if _is_blank(mount.source):
            yield Step(f"format the blank {mount.source} as {mount.kind}", script)
        else:
            loss = f"erases {mount.source}, which holds data of no known kind"
            yield Step(f"format {mount.source} as {mount.kind}", script, consequence=loss)
    elif found != [mount.kind]:
        raise Refused(
            f"{mount.source} holds {', '.join(found)}, not {mount.kind}, "
            "and is never formatted over"
        )


def _keep_the_way_in(mount: Mount) -> None:
    login = pwd.getpwnam(os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name)
    keys = os.path.realpath(f"{login.pw_dir}/.ssh/authorized_keys")
    if keys.startswith(f"{mount.path}/") and os.path.exists(keys):
        raise Refused(f"a mount at {mount.path} would hide {keys}, and lock {login.pw_name} out")


def _hiding(mount: Mount) -> Iterator[Step]:
    if names := contents(mount.path):
        what = f"the mount hides {some_of(names)} in {mount.path}; they stay on the disk"
        yield Step(what, "true", harms_jobs=True, replaces=True)


def _but_for_live_flags(line: str) -> list[str]:
    return [word for word in re.split("[ ,]", line) if word not in _LIVE_FLAGS]


def _restricting(mount: Mount, found: _Mounted) -> Iterator[Step]:
    wanted = [flag for flag in _LIVE_FLAGS if flag in mount.options.split(",")]
    if missing := [flag for flag in wanted if flag not in found.flags]:
        # With `bind` only this mount's flags change, and the server is not asked.
        flags = ",".join(["remount", "bind", *found.flags, *missing])
        command = ["mount", "--internal-only", "-o", flags, "none", mount.path]
        yield Step(f"set {','.join(missing)} while it stays mounted", shlex.join(command))


def mounting(mount: Mount) -> Iterator[Step]:
    path, found = shlex.quote(mount.path), _mounted(mount.path)
    if not found and (real := os.path.realpath(mount.path)) != mount.path:
        raise Refused(f"{mount.path} is a link to {real}, which has to be the `path`")
    if not (in_place := bool(found and _is_it(mount, found))):
        _keep_the_way_in(mount)
    if mount.disk and not in_place:
        yield from _formatting(mount)
    uuid = (
        call("blkid", "-p", "-s", "UUID", "-o", "value", mount.source).stdout.strip()
        if mount.disk
        else ""
    )
    line = (
        f"{f'UUID={uuid}' if uuid else mount.source} {mount.path} {mount.kind} "
        f"{mount.options},{MARK} 0 0"
    )
    lines = (text_of(FSTAB) or "").splitlines()
    same_path = [
        old for old in lines if re.match(rf"\s*[^#\s]\S*\s+{re.escape(mount.path)}/?\s", old)
    ]
    ours = [old for old in same_path if MARK in old]
    theirs = [old for old in same_path if MARK not in old]
    other_options = any(_but_for_live_flags(old) != _but_for_live_flags(line) for old in ours)

    if found and (not in_place or other_options):
        what = "unmount it, for its new options" if in_place else f"unmount {found.source}"
        yield Step(what, f"umount --recursive {path}", harms_jobs=True, replaces=not ours)
        in_place = False
    elif found:
        yield from _restricting(mount, found)
    else:
        yield from _hiding(mount)
    if same_path != [line]:
        text = [f"# {old}" if old in theirs else old for old in lines if old not in ours]
        what = "\n".join([*(f"-{old}" for old in same_path), f"+{line}"])
        script = writing(FSTAB, "\n".join([*text, line]) + "\n") + "\nsystemctl daemon-reload"
        # A line of the site's may name a secret, as Samba's do.
        yield Step(re.sub(r"(?i)(pass\w*=)[^,\s]+", r"\1***", what), script, replaces=bool(theirs))
    if not in_place:
        # In the foreground and once, whatever fstab says for the boot.
        options = re.sub(r"\b(bg|nofail),", "", f"{mount.options},")
        if mount.kind == "nfs":
            options += "retry=0"
        command = shlex.join(
            ["timeout", "120", "mount", "-t", mount.kind, "-o", options.strip(","), mount.source]
        )
        yield Step(f"mount {mount.source}", f"umask 022; mkdir -p {path}\n{command} {path}")
