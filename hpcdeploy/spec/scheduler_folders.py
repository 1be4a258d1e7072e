"""Finds a scheduler's own code, in `schedulers/NAME/`.

That code builds on the rest of hpcdeploy, so the rest finds it by name and does not import it.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import yaml

from hpcdeploy.catalog import System
from hpcdeploy.spec.cluster import Cluster

if TYPE_CHECKING:
    from hpcdeploy.schedulers.interface import Setup

# By `scheduler.kind`.
FOLDERS = {"slurm": "slurm", "gridengine": "gridengine", "pbs": "pbs", "none": "direct"}
_ROOT = Path(__file__).parents[1] / "schedulers"


def scheduler_module(kind: str, name: str) -> ModuleType:
    return import_module(f"hpcdeploy.schedulers.{FOLDERS[kind]}.{name}")


def setup_of(cluster: Cluster) -> "Setup":
    setup: Setup = scheduler_module(cluster.scheduler, "setup").SETUP
    return setup


def scheduler_modules(kind: str, *patterns: str) -> list[ModuleType]:
    folder = _ROOT / FOLDERS[kind]
    names = (path.stem for pattern in patterns for path in sorted(folder.glob(f"{pattern}.py")))
    return [scheduler_module(kind, name) for name in names]


@cache
def _declared_by(kind: str) -> dict[str, Any]:
    file = _ROOT / FOLDERS[kind] / "declared.yaml"
    return yaml.load(file.read_bytes(), yaml.CSafeLoader) if file.exists() else {}


def _declared() -> list[dict[str, Any]]:
    """Of every scheduler, so that a host's mounts and units stay as they are when it changes its."""
    return [own for own in map(_declared_by, FOLDERS) if own]


def accounts_of(cluster: Cluster) -> dict[int, str]:
    """The accounts that its scheduler's daemons run as, by uid."""
    name = _declared_by(cluster.scheduler).get("account")
    return {cluster.spec.scheduler.uid: name} if name and cluster.spec.scheduler else {}


def units(*roles: str) -> list[str]:
    return [own["units"][role] for own in _declared() for role in roles if role in own["units"]]


def never_restarted() -> list[str]:
    return [name for own in _declared() for name in own["never_restarted"]]


def packages_of(system: System) -> dict[str, list[str]]:
    """The system's packages and those of the schedulers, by purpose."""
    found = dict(system.packages)
    for own in _declared():
        for key in (system.installer, system.name):
            found |= own.get("packages", {}).get(key, {})
    return found
