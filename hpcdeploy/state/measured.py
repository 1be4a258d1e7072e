"""The latest figure that each check measured on each host.

It is a cache, in .hpcdeploy/ beside the cluster file.
"""

import contextlib
import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hpcdeploy.spec.cluster import Cluster

_FORMAT = 1


class Measurement(NamedTuple):
    value: float
    unit: str
    date: str


def cache_path(cluster: Cluster, kind: str = "measured") -> Path:
    return (
        cluster.folder
        / ".hpcdeploy"
        / f"{cluster.name}{'.lab' if cluster.connection == 'lab' else ''}.{kind}.json"
    )


def cache_file(cluster: Cluster, kind: str) -> Path:
    """Where to keep something about the cluster. Its folder is made, and ignores itself in git."""
    path = cache_path(cluster, kind)
    path.parent.mkdir(exist_ok=True)
    (path.parent / ".gitignore").write_text("*\n")
    return path


def _read(cluster: Cluster) -> dict[str, dict[str, Any]]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(cache_path(cluster).read_bytes())
        if stored["format"] == _FORMAT:
            return dict(stored["checks"])
    return {}


def read(cluster: Cluster, check: str) -> dict[str, Measurement]:
    return {host: Measurement(*row) for host, row in _read(cluster).get(check, {}).items()}


def save(cluster: Cluster, results: Iterable[tuple[str, Mapping[str, float], str | None]]) -> None:
    """Takes check, figures by host, and unit. Earlier figures of other checks and hosts stay."""
    checks, today = _read(cluster), time.strftime("%Y-%m-%d")
    for check, figures, unit in results:
        checks.setdefault(check, {}).update(
            {host: (value, unit, today) for host, value in figures.items()}
        )
    # A folder that cannot be written is no reason to fail the checks.
    with contextlib.suppress(OSError):
        cache_file(cluster, "measured").write_text(
            json.dumps({"format": _FORMAT, "checks": checks})
        )
