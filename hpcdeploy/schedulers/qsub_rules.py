"""What Grid Engine and OpenPBS cannot be given is an error, and is never left out in silence."""

import re
from collections.abc import Collection, Iterator

from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import Finding, Findings
from hpcdeploy.spec.rules.scheduler import configured, native_settings


def _only_slurms(cluster: Cluster) -> Iterator[tuple[KeyPath, str]]:
    assert cluster.spec.scheduler
    scheduler = cluster.spec.scheduler
    for key, what in (
        ("accounting", "slurmdbd"),
        ("accounts", "accounts"),
        ("qos", "qualities of service"),
        ("cgroups", "cgroups"),
        ("nvml", "nvml"),
        ("containers", "Pyxis"),
        ("files", "further files"),
        ("version", "a choice of version"),
    ):
        if getattr(scheduler, key):
            yield ("scheduler", key), what
    if "node_access" in scheduler.model_fields_set and scheduler.node_access != "open":
        yield ("scheduler", "node_access"), "a rule for logins"
    for name, partition in scheduler.partitions.items():
        if partition.preempt:
            yield ("scheduler", "partitions", name, "preempt"), "preemption"
    for name, group in cluster.groups.items():
        for key, what in (("type", "types of GPU"), ("mig", "MIG instances")):
            if any(getattr(entry, key) for entry in group.spec.gpus):
                yield ("nodes", name, "gpus"), what
    if len(controllers := cluster.with_role("controller")) > 1:
        yield ("nodes", controllers[1].group.name, "roles"), "a second controller"


def lacks(cluster: Cluster, path: KeyPath, what: str) -> Finding:
    assert cluster.queue
    message = f"{cluster.queue.title} cannot be given {what} from this file."
    return Finding(path, "conflict", message, "Remove it, or use `kind: slurm`.")


def inexpressible(cluster: Cluster, queue_name: str, remedy: str) -> Findings:
    """`queue_name` is the pattern that a partition's name has to match."""
    assert cluster.queue and cluster.spec.scheduler
    if isinstance(cluster.spec.scheduler.health_check, int):
        path = ("scheduler", "health_check")
        message = "Only Slurm runs a health check."
        yield Finding(path, "conflict", message, "Remove it, or use `kind: slurm`.")
    if not configured(cluster):
        return
    yield from (lacks(cluster, path, what) for path, what in _only_slurms(cluster))
    for name in cluster.partitions:
        if not re.fullmatch(queue_name, name):
            message = f"{cluster.queue.title} refuses this name."
            yield Finding(("scheduler", "partitions", name), "invalid", message, remedy)


def unwritable(cluster: Cluster, owned: Collection[str], unreadable: str, what: str) -> Findings:
    """`unreadable` is the pattern of a value that cannot be written, and `what` describes it."""
    assert cluster.queue
    for place, settings in native_settings(cluster):
        for key, value in settings.items():
            if key.lower() in owned:
                message = f"hpcdeploy writes {key} itself."
                yield Finding((*place, key), "owned-setting", message, "Remove it.")
            elif re.search(unreadable, value):
                message = f"{cluster.queue.title} cannot read {what}."
                yield Finding((*place, key), "invalid", message, "Remove it.")
