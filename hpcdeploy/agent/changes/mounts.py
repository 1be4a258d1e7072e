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


class Mounted(NamedTuple):
    source: str
    device: str
    # Those of this one mount, such as `ro` and `nosuid`.
    flags: list[str]
    # Whether it is the file system that is wanted there.
    is_wanted: bool = False


class Disk(NamedTuple):
    # What wipefs finds on it, such as `xfs` or `gpt`.
    signatures: tuple[str, ...] = ()
    # A device that is built on it, as by LVM or RAID.
    holder: str | None = None
    is_blank: bool = False


class Place(NamedTuple):
    """What a host has at a mount's path."""

    real_path: str
    mounted: Mounted | None = None
    # The names in the folder, while nothing is mounted on it.
    contents: tuple[str, ...] = ()
    fstab: tuple[str, ...] = ()
    # Of the file system on the disk.
    uuid: str = ""
    # The authorized_keys of the login that hpcdeploy uses, and that login.
    keys: str = ""
    login: str = ""

    @property
    def is_in_place(self) -> bool:
        return bool(self.mounted and self.mounted.is_wanted)


def _mounted(path: str) -> Mounted | None:
    """From the kernel's table, which a dead server cannot hang."""
    rows = [line.split() for line in (text_of("/proc/self/mountinfo") or "").splitlines()]
    found = [
        Mounted(row[row.index("-") + 2], row[2], row[5].split(","))
        for row in rows
        if row[4] == path and "autofs" not in row
    ]
    return found[-1] if found else None


def _is_it(mount: Mount, found: Mounted) -> bool:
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


def read_disk(path: str) -> Disk | None:
    if not os.path.exists(path):
        return None
    # wipefs finds nothing on a disk that cannot be read, either.
    with open(path, "rb") as disk:
        disk.read(2**20)
    listed = json.loads(output("wipefs", "--no-act", "--json", path) or "{}")
    signatures = tuple(sorted({entry["type"] for entry in listed.get("signatures", [])}))
    holders = glob.glob(f"/sys/class/block/{os.path.basename(os.path.realpath(path))}/holders/*")
    return Disk(
        signatures,
        holder=os.path.basename(holders[0]) if holders else None,
        is_blank=not signatures and _is_blank(path),
    )


def _read_place(mount: Mount) -> Place:
    """The path of a mounted file system is not touched, since its server may be dead."""
    fstab = tuple((text_of(FSTAB) or "").splitlines())
    place = Place(mount.path, fstab=fstab)
    if found := _mounted(mount.path):
        place = place._replace(mounted=found._replace(is_wanted=_is_it(mount, found)))
    else:
        real_path = os.path.realpath(mount.path)
        place = place._replace(real_path=real_path, contents=tuple(contents(mount.path)))
    if mount.disk:
        uuid = call("blkid", "-p", "-s", "UUID", "-o", "value", mount.source).stdout.strip()
        place = place._replace(uuid=uuid)
    if not place.is_in_place:
        login = pwd.getpwnam(os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name)
        keys = os.path.realpath(f"{login.pw_dir}/.ssh/authorized_keys")
        if os.path.exists(keys):
            place = place._replace(keys=keys, login=login.pw_name)
    return place


def formatting(mount: Mount, disk: Disk | None) -> Step | None:
    source = mount.source
    if not disk:
        # An iSCSI volume appears once the host has logged in, and the script looks again then.
        return Step(f"{source} is not there yet; it is formatted only if it is blank", "exit 1")
    if disk.holder:
        raise Refused(f"{source} is in use by {disk.holder}")
    if disk.signatures == (mount.kind,):
        return None
    if disk.signatures:
        found = ", ".join(disk.signatures)
        raise Refused(f"{source} holds {found}, not {mount.kind}, and is never formatted over")
    script = shlex.join([f"mkfs.{mount.kind}", source])
    if disk.is_blank:
        return Step(f"format the blank {source} as {mount.kind}", script)
    loss = f"erases {source}, which holds data of no known kind"
    return Step(f"format {source} as {mount.kind}", script, consequence=loss)


def refuse_unfit(mount: Mount, place: Place) -> None:
    if place.real_path != mount.path:
        raise Refused(f"{mount.path} is a link to {place.real_path}, which has to be the `path`")
    if place.keys.startswith(f"{mount.path}/"):
        raise Refused(
            f"a mount at {mount.path} would hide {place.keys}, and lock {place.login} out"
        )


def _but_for_live_flags(line: str) -> list[str]:
    return [word for word in re.split("[ ,]", line) if word not in _LIVE_FLAGS]


def _restricting(mount: Mount, found: Mounted) -> Iterator[Step]:
    wanted = [flag for flag in _LIVE_FLAGS if flag in mount.options.split(",")]
    if missing := [flag for flag in wanted if flag not in found.flags]:
        # With `bind` only this mount's flags change, and the server is not asked.
        flags = ",".join(["remount", "bind", *found.flags, *missing])
        command = ["mount", "--internal-only", "-o", flags, "none", mount.path]
        yield Step(f"set {','.join(missing)} while it stays mounted", shlex.join(command))


def mounting(mount: Mount) -> Iterator[Step]:
    place = _read_place(mount)
    refuse_unfit(mount, place)
    if (
        mount.disk
        and not place.is_in_place
        and (step := formatting(mount, read_disk(mount.source)))
    ):
        yield step
        # For the new file system's UUID.
        place = _read_place(mount)
    yield from mount_steps(mount, place)


def mount_steps(mount: Mount, place: Place) -> Iterator[Step]:
    path = shlex.quote(mount.path)
    found = place.mounted
    in_place = place.is_in_place
    source = f"UUID={place.uuid}" if place.uuid else mount.source
    line = f"{source} {mount.path} {mount.kind} {mount.options},{MARK} 0 0"
    lines = place.fstab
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
    elif place.contents:
        hidden = some_of(list(place.contents))
        what = f"the mount hides {hidden} in {mount.path}; they stay on the disk"
        yield Step(what, "true", harms_jobs=True, replaces=True)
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
