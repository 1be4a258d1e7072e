"""Cross-checks: mistakes that span several keys, and that would otherwise show only on a host."""

from hpcdeploy.agent.problems import Problem
from hpcdeploy.agent.suggest import sentences
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules import (
    accounts,
    checks,
    environment_files,
    gpus,
    hosts,
    networks,
    other_schedulers,
    scheduler,
    software,
    storage,
    system,
    users,
)
from hpcdeploy.spec.rules.rule import Rule

__all__ = ["check", "sentences"]


def check(cluster: Cluster, damaged: list[KeyPath]) -> list[Problem]:
    """Run every rule but those that read a `damaged` key, since they would only repeat its error."""
    return [
        finding if isinstance(finding, Problem) else cluster.document.problem(*finding)
        for module in (
            hosts,
            gpus,
            networks,
            storage,
            system,
            users,
            scheduler,
            accounts,
            other_schedulers,
            software,
            environment_files,
            checks,
        )
        for rule in vars(module).values()
        if isinstance(rule, Rule) and not any(rule.reads(path) for path in damaged)
        for finding in rule.run(cluster)
    ]
