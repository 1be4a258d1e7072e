"""One file describes a GPU cluster. One command makes the hosts match it and proves that they work.

The names in `__all__` are the public API. Every module of the package is private.
"""

# ruff: noqa: F405

from importlib import import_module
from typing import TYPE_CHECKING

from hpcdeploy.base.problems import BadInput, Problem

__version__ = "0.3.0"
__all__ = [
    "BadInput",
    "Change",
    "Check",
    "Cluster",
    "Job",
    "Lock",
    "Problem",
    "Result",
    "apply",
    "backup",
    "bundle",
    "env_list",
    "env_prune",
    "env_show",
    "fit",
    "history",
    "image_build",
    "image_list",
    "image_pull",
    "image_push",
    "init",
    "job",
    "lab_down",
    "lab_exec",
    "lab_fault",
    "lab_up",
    "load",
    "lock",
    "node_drain",
    "node_evidence",
    "node_history",
    "node_power",
    "node_reboot",
    "node_resume",
    "node_update",
    "plan",
    "render",
    "report",
    "restore",
    "rollback",
    "rotate_key",
    "run",
    "schema",
    "status",
    "submit",
    "sweep",
    "usage",
    "validate",
]

if TYPE_CHECKING:
    from hpcdeploy.api import *  # noqa: F403
else:
    # On first use, since every command starts by importing this file.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'hpcdeploy' has no attribute {name!r}")
        return getattr(import_module("hpcdeploy.api"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
