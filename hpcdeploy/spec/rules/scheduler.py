"""Rules for the scheduler."""

from collections.abc import Iterator

from hpcdeploy.base.hostlist import fold
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import MANAGE, SELECTORS, Finding, Findings, rule, selects


def configured(cluster: Cluster) -> bool:
    return cluster.scheduler != "none" and any(
        "scheduler" in group.manage for group in cluster.groups.values()
    )


@rule("scheduler.kind", "nodes.*.roles", "nodes.*.cpus", *MANAGE)
def a_managed_scheduler_has_its_hosts(cluster: Cluster) -> Findings:
    if not configured(cluster):
        return
    if not cluster.controller:
        remedy = "Add `controller` to the `roles` of one host's group."
        yield Finding(("scheduler",), "missing", "No host has the role `controller`.", remedy)
    for name, group in cluster.groups.items():
        if "compute" in group.spec.roles and not group.spec.cpus and "scheduler" in group.manage:
            message = "Without `cpus` the scheduler gives jobs one CPU on each of these hosts."
            yield Finding(
                ("nodes", name), "no-cpus", message, "Add `cpus` and `memory`.", "warning"
            )


@rule("scheduler.kind", "scheduler.partitions.*.nodes", *SELECTORS)
def partitions_hold_compute_hosts(cluster: Cluster) -> Findings:
    declared = cluster.spec.scheduler and cluster.spec.scheduler.partitions
    for name, partition in cluster.partitions.items() if declared or configured(cluster) else ():
        if (
            cluster.hosts
            and selects(cluster, partition.nodes)
            and not cluster.partition_hosts(name)
        ):
            message = (
                f"None of {fold(host.name for host in cluster.select(partition.nodes))} has the "
                "role `compute`."
            )
            path = ("scheduler", "partitions", name, "nodes")
            yield Finding(path, "empty-partition", message, "Add the role, or select other hosts.")


@rule()
def one_partition_is_the_default(cluster: Cluster) -> Findings:
    defaults = [name for name, partition in cluster.partitions.items() if partition.default]
    for name in defaults[1:]:
        message = f"{defaults[0]} is the default too."
        yield Finding(
            ("scheduler", "partitions", name, "default"), "conflict", message, "Keep one default."
        )


def native_settings(cluster: Cluster) -> Iterator[tuple[KeyPath, dict[str, str]]]:
    """Each table of the scheduler's own keys, with its place in the file."""
    for name, group in cluster.spec.nodes.items():
        yield ("nodes", name, "settings"), group.settings
    for name, partition in cluster.partitions.items():
        yield ("scheduler", "partitions", name, "settings"), partition.settings
    if cluster.spec.scheduler:
        yield ("scheduler", "settings"), cluster.spec.scheduler.settings
