"""Looks into users' homes, with no process for each. The answers are those of a guard."""

from __future__ import annotations

import base64
import contextlib
import ctypes
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.probe.question import Question

# The comment of the key's line in authorized_keys.
MARK = "hpcdeploy-jobs"
_MOST_BYTES = 2**20
_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class HasHome(Question[Output]):
    home: str

    def answer(self) -> Output:
        if os.path.isdir(self.home):
            return Output(0, "", "")
        return Output(1, f"{self.home} does not exist", "")


@contextlib.contextmanager
def _as_user(uid: int, gid: int) -> Iterator[None]:
    """For this thread's files alone. Root must not follow a user's links, and may be squashed."""
    old_gid = _LIBC.setfsgid(gid)
    old_uid = _LIBC.setfsuid(uid)
    try:
        yield
    finally:
        _LIBC.setfsuid(old_uid)
        _LIBC.setfsgid(old_gid)


def _lines(path: str) -> list[bytes]:
    """Raises ValueError unless it is a plain file, or missing."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError(f"{path} is not a plain file")
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return (file.read(_MOST_BYTES) or b"").split(b"\n")
    except OSError:
        return []


@dataclass(frozen=True)
class HasJobKey(Question[Output]):
    home: str
    uid: int
    gid: int
    # From the home.
    key: str
    options: str

    def answer(self) -> Output:
        key = f"{self.home}/{self.key}"
        listing = f"{self.home}/.ssh/authorized_keys"
        try:
            with _as_user(self.uid, self.gid):
                private = _lines(key)
                authorized = _lines(listing)
        except ValueError as error:
            return Output(1, str(error), "")
        if any(self._is_of(private, line) for line in authorized):
            return Output(0, "", "")
        return Output(1, f"{listing} lacks {key}", "")

    def _is_of(self, private: list[bytes], line: bytes) -> bool:
        """OpenSSH's file of a private key holds the public key as it is."""
        words = line.split(b" ")
        if len(words) != 4 or (words[0], words[3]) != (self.options.encode(), MARK.encode()):
            return False
        body = b"".join(part for part in private if not part.startswith(b"-----"))
        with contextlib.suppress(ValueError):
            public = base64.b64decode(words[2])
            return len(public) > 32 and public in base64.b64decode(body)
        return False
