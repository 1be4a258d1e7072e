"""Remembers where each of a user's jobs has its log, since schedulers forget."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_KEPT = 2000


def _folder(cluster: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "hpcdeploy", cluster, "logs")


def remember(cluster: str, job: str, log: str) -> None:
    # The job is submitted by now, and a full home must not hide that.
    with contextlib.suppress(OSError):
        folder = _folder(cluster)
        folder.mkdir(parents=True, exist_ok=True)
        link = folder / job.partition(".")[0]
        link.unlink(missing_ok=True)
        link.symlink_to(log)
        for old in sorted(os.listdir(folder), key=lambda name: (len(name), name))[:-_KEPT]:
            (folder / old).unlink()


def log_of(cluster: str, job: str) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(_folder(cluster) / job.partition(".")[0])
    return None


def trial_logs(log: str | None) -> str | None:
    """Where the output is, if this log is that of a sweep's job."""
    folder, name = os.path.split(log or "")
    is_sweep = name.startswith("job-") and os.path.exists(os.path.join(folder, "search.json"))
    return f"Each trial has its own log, {folder}/N.log." if is_sweep else None
