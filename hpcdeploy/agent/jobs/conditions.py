"""What a study's trials run in. Trials under other conditions could not be compared with them."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from hpcdeploy.agent.jobs.request import Placed
from hpcdeploy.agent.jobs.site import JobSite, usage
from hpcdeploy.agent.jobs.versions import Pinned

_NEW_STUDY = "name a new folder with --study"


def conditions(placed: Placed, has_snapshot: bool) -> dict[str, Any]:
    request, software = placed.request, placed.software
    is_file = software.name.startswith("/")
    return {
        "flags": {
            "--env": request.env,
            "--image": software.name if software.image else None,
            "--nodes": request.nodes,
            "--gpus": request.gpus,
            "--per-node": request.per_node,
            "--mpi": request.mpi,
            "--snapshot": has_snapshot,
        },
        "pinned": list(placed.pinned),
        "snapshot": placed.snapshot and str(placed.snapshot.folder),
        "python": placed.python.prefix if software.is_own and placed.python else None,
        "packages": placed.python.packages() if software.is_own and placed.python else [],
        "image_time": os.stat(software.name).st_mtime_ns if is_file else None,
    }


def as_before(site: JobSite, placed: Placed, has_snapshot: bool, before: dict[str, Any]) -> Placed:
    """With the version that the study began with. It refuses what cannot be had as it was."""
    now = conditions(placed, has_snapshot)
    for flag, value in before["flags"].items():
        if value != now["flags"][flag]:
            was = f"no {flag}" if not value else flag if value is True else f"{flag} {value}"
            raise usage(f"This study's trials ran with {was}.", f"Keep to that, or {_NEW_STUDY}.")
    pinned = Pinned(*before["pinned"])
    # Further packages do no harm.
    gone = sorted(set(before["packages"]) - set(now["packages"]))
    if before["python"] != now["python"]:
        gone = [before["python"]]
    elif before["image_time"] != now["image_time"]:
        gone = [f"an earlier {placed.software.name}"]
    elif pinned.image_file and placed.software.is_remote:
        gone = [] if os.path.exists(pinned.image_file) else [pinned.image_file]
    elif pinned != placed.pinned:
        version = pinned.version and f"{site.prefix}/envs/{placed.software.name}/{pinned.version}"
        paths = filter(None, (version, pinned.venv, pinned.image_file))
        gone = [path for path in paths if not os.path.exists(path)]
    if gone:
        message = f"This study's trials ran with {', '.join(gone[:3])}, and new ones would not."
        raise usage(message, f"Go back to that, or {_NEW_STUDY}.")
    return replace(placed, pinned=pinned)
