"""Lets `job why` ask a job to look at itself, through a file beside its log.

That is for when the login host's srun cannot reach the nodes, as in the middle of an upgrade.
"""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import asdict
from pathlib import Path

from hpcdeploy.agent.schedulers.interface import Cause

_ANSWER_SECONDS = 50


def _path(log: str) -> Path:
    return Path(log).with_name(f".{Path(log).name}.look")


def ask(log: str) -> Cause | None:
    """An empty file is the question."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    with contextlib.suppress(OSError):
        _path(log).write_text("")
        try:
            while time.monotonic() < deadline:
                time.sleep(1)
                with contextlib.suppress(ValueError, TypeError):
                    return Cause(**json.loads(_path(log).read_bytes()))
        finally:
            _path(log).unlink()
    return None


def is_asked(log: str) -> bool:
    with contextlib.suppress(OSError):
        return not _path(log).read_bytes()
    return False


def answer(log: str, cause: Cause) -> None:
    if is_asked(log):
        with contextlib.suppress(OSError):
            _path(log).write_text(json.dumps(asdict(cause)))
