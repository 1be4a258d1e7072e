"""What an environment's or an image's name means at the time of `submit`. A job keeps that,
however long it waits, and however often it starts.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from hpcdeploy.agent.jobs.site import Software


class Pinned(NamedTuple):
    """Each is None where there is none, or this host does not have the software."""

    # Of an environment.
    version: str | None = None
    # The user's active virtual environment, if it was made on top of that one.
    venv: str | None = None
    image_file: str | None = None


def _found(pattern: str, path: str) -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(pattern, Path(path).read_text("utf-8", "replace"), re.MULTILINE):
            return found[1]
    return None


def pinned(prefix: str, software: Software) -> Pinned:
    if software.is_own or software.is_remote:
        return Pinned()
    if software.image:
        activation = f"{prefix}/activate/image/{software.name}"
        return Pinned(image_file=_found(r"^export HPCDEPLOY_IMAGE='?(/.*?)'?$", activation))
    versions = Path(prefix, "envs", software.name)
    venv = os.environ.get("VIRTUAL_ENV")
    if venv and (home := _found(r"^home *= *(.*?) *$", f"{venv}/pyvenv.cfg")):
        base = Path(home).resolve().parent
        if base.parent == versions.resolve():
            return Pinned(base.name, venv)
    with contextlib.suppress(OSError):
        return Pinned(os.readlink(versions / "current"))
    return Pinned()
