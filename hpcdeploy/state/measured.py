"""The latest figure that each check measured on each host. It is a cache, in .hpcdeploy/ beside the cluster file."""

import contextlib
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hpcdeploy.spec.cluster import Cluster

_FORMAT = 1


class Measurement(NamedTuple):
    value: float
    unit: str
    date: str


def _path(cluster: Cluster) -> Path:
    return cluster.folder / ".hpcdeploy" / f"{cluster.name}{'.lab' * (cluster.connection == 'lab')}.measured.json"


def _read(cluster: Cluster) -> dict[str, dict[str, Any]]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(_path(cluster).read_bytes())
        if stored["format"] == _FORMAT:
            return dict(stored["checks"])
    return {}


def read(cluster: Cluster, check: str) -> dict[str, Measurement]:
    return {host: Measurement(*row) for host, row in _read(cluster).get(check, {}).items()}


def save(cluster: Cluster, results: Iterable[tuple[str, Sequence[str], object, str | None]]) -> None:
    """Takes check, hosts, value and unit. Earlier figures of other checks and hosts stay."""
    checks, path = _read(cluster), _path(cluster)
    for check, hosts, value, unit in results:
        if unit and isinstance(value, int | float):
            checks.setdefault(check, {}).update(dict.fromkeys(hosts, (value, unit, time.strftime("%Y-%m-%d"))))
    # A folder that cannot be written is no reason to fail the checks.
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        (path.parent / ".gitignore").write_text("*\n")
        path.write_text(json.dumps({"format": _FORMAT, "checks": checks}))
