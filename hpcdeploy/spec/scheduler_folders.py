"""Finds a scheduler's own code, in `schedulers/NAME/`.

That code builds on the rest of hpcdeploy, so the rest finds it by name and does not import it.
"""

from importlib import import_module
from types import ModuleType

# By `scheduler.kind`.
FOLDERS = {"slurm": "slurm", "gridengine": "gridengine", "pbs": "pbs", "none": "direct"}


def scheduler_module(kind: str, name: str) -> ModuleType:
    return import_module(f"hpcdeploy.schedulers.{FOLDERS[kind]}.{name}")
