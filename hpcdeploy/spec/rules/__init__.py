"""Cross-checks: mistakes that span several keys, and that would otherwise show only on a host."""

from importlib import import_module
from types import ModuleType

from hpcdeploy.base.problems import Problem
from hpcdeploy.base.suggest import sentences
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules import (
    gpus,
    hosts,
    networks,
    scheduler,
    software,
    storage,
    system,
    topology,
    users,
)
from hpcdeploy.spec.rules.rule import Rule
from hpcdeploy.spec.scheduler_folders import scheduler_modules

__all__ = ["check", "sentences"]


def check(cluster: Cluster, damaged: list[KeyPath]) -> list[Problem]:
    """Run every rule but those that read a `damaged` key, since they would only repeat its error."""
    return [
        finding if isinstance(finding, Problem) else cluster.document.problem(*finding)
        for module in (
            hosts,
            gpus,
            networks,
            topology,
            storage,
            system,
            users,
            scheduler,
            *(() if _kind_is_unknown(damaged) else _schedulers_own(cluster)),
            software,
            # Like a scheduler's rules, these lie with their subject and are found by name.
            import_module("hpcdeploy.envs.rules"),
            import_module("hpcdeploy.checks.rules"),
        )
        for rule in vars(module).values()
        if isinstance(rule, Rule) and not any(rule.reads(path) for path in damaged)
        for finding in rule.run(cluster)
    ]


def _kind_is_unknown(damaged: list[KeyPath]) -> bool:
    return ("scheduler", "kind") in damaged


def _schedulers_own(cluster: Cluster) -> list[ModuleType]:
    return scheduler_modules(cluster.scheduler, "rules", "*_rules")
