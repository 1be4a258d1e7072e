"""Holds a cluster's apply lock for as long as the admin's machine is heard from, and stores files
under it.
"""

from __future__ import annotations

import base64
import errno
import fcntl
import glob
import json
import os
import signal
import sys
import time
from pathlib import Path

from hpcdeploy.agent.probe.audit import log
from hpcdeploy.agent.probe.chunks import write_file, write_state
from hpcdeploy.agent.probe.question import MARKER

SILENCE_SECONDS = 60
# For a holder that has just been killed to be gone.
_PATIENCE_SECONDS = 1


def hold(path: str, holder: str, pattern: str) -> None:
    """Says whether it has the lock, who had it, and what the last file that matches `pattern`
    holds.

    Then each line of input is empty, or `release`, or a file to store. The kernel frees the lock
    when this ends.
    """
    os.umask(0o022)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.umask(0o077)
    with open(path, "a+", encoding="utf-8", errors="replace") as lock:
        held = _take(lock.fileno())
        lock.seek(0)
        before = lock.read()
        if not held:
            _say(held=False, holder=before)
            return
        lock.truncate(0)
        print(holder, end="", file=lock, flush=True)
        last = max(glob.glob(pattern), default=None)
        _say(
            held=True, holder=before, last=last and [last, Path(last).read_text("utf-8", "replace")]
        )
        signal.alarm(SILENCE_SECONDS)
        for line in sys.stdin.buffer:
            signal.alarm(SILENCE_SECONDS)
            if line == b"release\n":
                lock.truncate(0)
                return
            if line.strip():
                _store(**json.loads(line))


def _take(descriptor: int) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(0.1)
        except OSError as error:
            # A prefix can lie on Lustre that is mounted without locks.
            if error.errno != errno.ENOSYS:
                raise
            return True
    return False


def _store(path: str, content: str, is_state: bool, is_entry: bool = False) -> None:
    if is_entry:
        log(base64.b64decode(content))
    try:
        (write_state if is_state else write_file)(Path(path), base64.b64decode(content))
    except OSError as error:
        _say(error=str(error))
    else:
        _say(error=None)


def _say(**fields: object) -> None:
    print(f"\n{MARKER}{json.dumps(fields)}", flush=True)
