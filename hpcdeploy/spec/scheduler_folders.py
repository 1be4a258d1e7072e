"""Finds a scheduler's own code, in `schedulers/NAME/`.

That code builds on the rest of hpcdeploy, so the rest finds it by name and does not import it.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from hpcdeploy.spec.cluster import Cluster

if TYPE_CHECKING:
    from hpcdeploy.schedulers.interface import Setup

# By `scheduler.kind`.
FOLDERS = {"slurm": "slurm", "gridengine": "gridengine", "pbs": "pbs", "none": "direct"}


def scheduler_module(kind: str, name: str) -> ModuleType:
    return import_module(f"hpcdeploy.schedulers.{FOLDERS[kind]}.{name}")


def setup_of(cluster: Cluster) -> "Setup":
    setup: Setup = scheduler_module(cluster.scheduler, "setup").SETUP
    return setup


def scheduler_modules(kind: str, *patterns: str) -> list[ModuleType]:
    folder = Path(__file__).parents[1] / "schedulers" / FOLDERS[kind]
    names = (path.stem for pattern in patterns for path in sorted(folder.glob(f"{pattern}.py")))
    return [scheduler_module(kind, name) for name in names]
