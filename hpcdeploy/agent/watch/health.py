"""What passes between a job and its node's health check.

The check leaves what it found in a file that all may read. Through a socket of systemd's, a job
may have it run now. The job is believed in nothing: it can only bring a test forward.
"""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FAULTS = "/run/hpcdeploy-faults.json"
SOCKET = "/run/hpcdeploy-check.socket"
# The one byte that a job sends.
CHECK = b"c"
SUSPECT = b"s"
_CHECK_SECONDS = 40


def _published() -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(Path(FAULTS).read_bytes()))
    return {"at": 0, "faults": []}


def faults() -> list[dict[str, Any]]:
    """Each has `check`, `message`, `breaks_jobs`, and `by_job` if jobs cause it."""
    return list(_published()["faults"])


def published(began: float, found: Iterable[dict[str, Any]]) -> str:
    """The text of the file."""
    return json.dumps({"at": began, "faults": list(found)})


def _ask(what: bytes) -> None:
    """Waits for a check that began after now, where there are checks."""
    asked = time.time()
    while time.time() - asked < _CHECK_SECONDS:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_CHECK_SECONDS)
            try:
                connection.connect(SOCKET)
            except OSError:
                return
            # While it serves another job, systemd drops the connection with the byte unread.
            with contextlib.suppress(OSError):
                connection.sendall(what)
                if not connection.recv(1) and _published()["at"] >= asked:
                    return
        time.sleep(1)


def check_now() -> list[dict[str, Any]]:
    _ask(CHECK)
    return faults()


def suspect() -> None:
    """The node gets its load test as soon as it is idle."""
    _ask(SUSPECT)
