"""Questions about the machine, its files and its accounts."""

from __future__ import annotations

import base64
import contextlib
import functools
import glob
import grp
import hashlib
import os
import pwd
import shlex
import stat
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from hpcdeploy.agent.probe.question import Question
from hpcdeploy.base.text import decode

_T = TypeVar("_T")


@dataclass(frozen=True)
class Machine:
    os_id: str
    os_version: str
    arch: str
    cpus: int
    memory: int
    user: str
    login: str
    cgroups_writable: bool


@dataclass(frozen=True)
class Describe(Question[Machine]):
    def answer(self) -> Machine:
        release = dict(
            word.split("=", 1)
            for word in shlex.split(Path("/etc/os-release").read_text(), comments=True)
        )
        user = _user_name(os.getuid())
        return Machine(
            os_id=release.get("ID", "linux"),
            os_version=release.get("VERSION_ID", ""),
            arch=os.uname().machine,
            cpus=os.sysconf("SC_NPROCESSORS_ONLN"),
            memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            user=user,
            login=os.environ.get("SUDO_USER", user),
            # Version 2's root, or the version 1 controller that Slurm tracks processes with.
            cgroups_writable=any(
                os.access(f"/sys/fs/cgroup/{v}cgroup.procs", os.W_OK) for v in ("", "freezer/")
            ),
        )


@dataclass(frozen=True)
class FileState:
    exists: bool = False
    is_folder: bool = False
    mode: int = 0
    owner: str = ""
    group: str = ""
    sha256: str = ""
    text: str | None = None


@dataclass(frozen=True)
class ReadFile(Question[FileState]):
    path: str
    with_text: bool = False
    # The text stays on the host when it has this digest, because the asker knows it already.
    known_sha256: str = ""

    def answer(self) -> FileState:
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return FileState()
        content = Path(self.path).read_bytes() if stat.S_ISREG(status.st_mode) else b""
        digest = hashlib.sha256(content).hexdigest()
        return FileState(
            exists=True,
            is_folder=stat.S_ISDIR(status.st_mode),
            mode=stat.S_IMODE(status.st_mode),
            owner=_user_name(status.st_uid),
            group=_group_name(status.st_gid),
            sha256=digest,
            text=decode(content) if self.with_text and digest != self.known_sha256 else None,
        )


@dataclass(frozen=True)
class ReadFiles(Question[dict[str, str]]):
    pattern: str

    def answer(self) -> dict[str, str]:
        return {path: Path(path).read_text("utf-8", "replace") for path in glob.glob(self.pattern)}


@dataclass(frozen=True)
class ListFiles(Question[list[str]]):
    pattern: str

    def answer(self) -> list[str]:
        return sorted(glob.glob(self.pattern))


@dataclass(frozen=True)
class ReadBytes(Question[str]):
    """Gives base64."""

    path: str

    def answer(self) -> str:
        return base64.b64encode(Path(self.path).read_bytes()).decode()


@dataclass(frozen=True)
class Running(Question[list[str]]):
    """Those of these programs that run."""

    names: tuple[str, ...]

    def answer(self) -> list[str]:
        found = set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as name:
                found.add(name.read().strip())
        return sorted(found.intersection(self.names))


@dataclass(frozen=True)
class UnixAccount:
    uid: int
    gid: int
    home: str
    shell: str
    groups: list[str]
    expiry_day: str
    full_name: str = ""


@dataclass(frozen=True)
class AccountState:
    account: UnixAccount | None
    own_group_gid: int | None
    uid_holder: str | None
    gid_holder: str | None
    missing_groups: list[str] = field(default_factory=list)
    # Whether it has processes. That is only looked at if its ids or its home are to change.
    is_busy: bool = False
    # Whether it has a connection over ssh.
    is_logged_in: bool = False


@dataclass(frozen=True)
class GroupState:
    gid: int | None
    gid_holder: str | None


@dataclass(frozen=True)
class ReadGroup(Question[GroupState]):
    name: str
    gid: int | None = None

    def answer(self) -> GroupState:
        gid = gid_holder = None
        with contextlib.suppress(KeyError):
            gid = grp.getgrnam(self.name).gr_gid
        with contextlib.suppress(KeyError):
            gid_holder = grp.getgrgid(self.gid).gr_name if self.gid else None
        return GroupState(gid, gid_holder)


@dataclass(frozen=True)
class ReadAccount(Question[AccountState]):
    name: str
    uid: int
    gid: int
    home: str | None = None
    groups: tuple[str, ...] = ()

    def answer(self) -> AccountState:
        local = _local_accounts()
        entry = _first(local.users.get(self.name), pwd.getpwnam, self.name)
        holder = _first(local.uids.get(self.uid), pwd.getpwuid, self.uid)
        own_group = _first(local.groups.get(self.name), grp.getgrnam, self.name)
        gid_holder = _first(local.gids.get(self.gid), grp.getgrgid, self.gid)
        account = self._account(entry, local) if entry else None
        is_busy = False
        if account:
            wanted = (self.uid, self.gid, self.home or account.home)
            is_busy = (account.uid, account.gid, account.home) != wanted and _runs(account.uid)
        return AccountState(
            account,
            own_group_gid=own_group.gr_gid if own_group else None,
            uid_holder=holder.pw_name if holder else None,
            gid_holder=gid_holder.gr_name if gid_holder else None,
            missing_groups=[
                name
                for name in self.groups
                if not _first(local.groups.get(name), grp.getgrnam, name)
            ],
            is_busy=is_busy,
            is_logged_in=bool(account and account.uid in _logged_in()),
        )

    def _account(self, entry: pwd.struct_passwd, local: _LocalAccounts) -> UnixAccount:
        primary = local.gids.get(entry.pw_gid)
        groups = [primary.gr_name, *local.memberships.get(self.name, ())] if primary else []
        if not groups or not set(self.groups) <= set(groups):
            # A directory may know of more.
            groups = [_group_name(gid) for gid in os.getgrouplist(self.name, entry.pw_gid)]
        return UnixAccount(
            entry.pw_uid,
            entry.pw_gid,
            entry.pw_dir,
            entry.pw_shell,
            groups,
            local.expiry_days.get(self.name, ""),
            entry.pw_gecos,
        )


def _first(local: _T | None, look_up: Callable[[Any], _T], key: object) -> _T | None:
    with contextlib.suppress(KeyError):
        return local or look_up(key)
    return None


def _rows(path: str, width: int) -> list[list[str]]:
    with contextlib.suppress(OSError), open(path, errors="replace") as lines:
        rows = (
            line.rstrip("\n").split(":") for line in lines if not line.startswith(("+", "-", "#"))
        )
        return [row for row in rows if len(row) == width and (width == 9 or row[2].isdecimal())]
    return []


class _LocalAccounts:
    """The C library would read these files again for each user. The first entry of a name counts."""

    def __init__(self) -> None:
        users = [
            pwd.struct_passwd((name, "x", int(uid), int(gid), *rest))
            for name, _, uid, gid, *rest in reversed(_rows("/etc/passwd", 7))
            if gid.isdecimal()
        ]
        groups = [
            grp.struct_group((name, "x", int(gid), members.split(",")))
            for name, _, gid, members in reversed(_rows("/etc/group", 4))
        ]
        self.users = {user.pw_name: user for user in users}
        self.uids = {user.pw_uid: user for user in users}
        self.groups = {group.gr_name: group for group in groups}
        self.gids = {group.gr_gid: group for group in groups}
        self.expiry_days = {row[0]: row[7] for row in reversed(_rows("/etc/shadow", 9))}
        self.memberships: dict[str, list[str]] = {}
        for group in reversed(groups):
            for member in group.gr_mem:
                self.memberships.setdefault(member, []).append(group.gr_name)


_ONE_READER = threading.Lock()
_read_local_accounts = functools.cache(_LocalAccounts)


def _local_accounts() -> _LocalAccounts:
    with _ONE_READER:
        return _read_local_accounts()


def _runs(uid: int) -> bool:
    """As usermod tells it: by any of a process's user ids."""
    for path in glob.glob("/proc/[0-9]*/status"):
        with contextlib.suppress(OSError), open(path, errors="replace") as status:
            if any(line.startswith("Uid:") and str(uid) in line.split() for line in status):
                return True
    return False


@functools.cache
def _logged_in() -> set[int]:
    uids = set()
    for path in glob.glob("/proc/[0-9]*/status"):
        with contextlib.suppress(OSError):
            status = Path(path).read_text(errors="replace")
            if status.startswith("Name:\tsshd"):
                uids.add(int(status.partition("\nUid:")[2].split()[0]))
    return uids


@functools.cache
def _user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


@functools.cache
def _group_name(gid: int) -> str:
    with contextlib.suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)
