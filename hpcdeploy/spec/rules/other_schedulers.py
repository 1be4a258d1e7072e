"""What Grid Engine and OpenPBS cannot be given is an error, and is never left out in silence."""

import re
from collections.abc import Iterator

from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import MANAGE, Finding, Findings, rule
from hpcdeploy.spec.rules.scheduler import configured

_TITLES = {"gridengine": "Grid Engine", "pbs": "OpenPBS"}
_OWNED = {
    "gridengine": ("hostlist", "hostname", "qname"),
    "pbs": ("queue_type", "resources_available.queues"),
}
# From sge_types(5), and from PBS_MAXQUEUENAME and the server's check of a queue's name.
_QUEUE = {
    "gridengine": (
        r"(?!(?i:none|all|template)$)[A-Za-z].*",
        "Start it with a letter, and avoid none, all and template.",
    ),
    "pbs": (r"[A-Za-z][\w.-]{0,14}", "Use up to 15 characters, and start with a letter."),
}


def _only_slurms(cluster: Cluster) -> Iterator[tuple[KeyPath, str]]:
    assert cluster.spec.scheduler
    scheduler = cluster.spec.scheduler
    for key, what in (
        ("accounting", "slurmdbd"),
        ("accounts", "accounts"),
        ("qos", "qualities of service"),
        ("cgroups", "cgroups"),
        ("files", "further files"),
        ("version", "a choice of version"),
    ):
        if getattr(scheduler, key):
            yield ("scheduler", key), what
    for name, partition in scheduler.partitions.items():
        if partition.preempt:
            yield ("scheduler", "partitions", name, "preempt"), "preemption"
        if partition.priority and cluster.scheduler == "gridengine":
            yield ("scheduler", "partitions", name, "priority"), "priorities of queues"
    for name, group in cluster.groups.items():
        for key, what in (("type", "types of GPU"), ("mig", "MIG instances")):
            if any(getattr(entry, key) for entry in group.spec.gpus):
                yield ("nodes", name, "gpus"), what
    if len(controllers := cluster.with_role("controller")) > 1:
        yield ("nodes", controllers[1].group.name, "roles"), "a second controller"


@rule("scheduler.kind", *MANAGE)
def the_scheduler_can_express_the_file(cluster: Cluster) -> Findings:
    kind = cluster.scheduler
    if kind not in ("pbs", "none") and cluster.spec.scheduler and cluster.spec.scheduler.packages:
        yield Finding(
            ("scheduler", "packages"), "conflict", "This names OpenPBS's packages.", "Remove it."
        )
    if kind not in _TITLES or not configured(cluster):
        return
    for path, what in _only_slurms(cluster):
        message = f"{_TITLES[kind]} cannot be given {what} from this file."
        yield Finding(path, "conflict", message, "Remove it, or use `kind: slurm`.")
    pattern, remedy = _QUEUE[kind]
    for name in (name for name in cluster.partitions if not re.fullmatch(pattern, name)):
        yield Finding(
            ("scheduler", "partitions", name),
            "invalid",
            f"{_TITLES[kind]} refuses this name.",
            remedy,
        )
    for name, group in cluster.groups.items():
        joins = "scheduler" in group.manage and set(group.spec.roles) != {"storage"}
        if (
            kind == "gridengine"
            and joins
            and group.system
            and "gridengine-exec" not in group.system.packages
        ):
            path = ("nodes", name, "os") if group.spec.os else ("os",)
            yield Finding(
                path,
                "conflict",
                f"{group.system.name} has no Grid Engine.",
                "Use Debian or Ubuntu.",
            )


@rule("scheduler.kind")
def native_keys_can_be_set(cluster: Cluster) -> Findings:
    if not cluster.spec.scheduler or (kind := cluster.scheduler) not in _TITLES:
        return
    tables: dict[KeyPath, dict[str, str]] = {
        ("nodes", n): g.settings for n, g in cluster.spec.nodes.items()
    }
    tables |= {
        ("scheduler", "partitions", name): p.settings for name, p in cluster.partitions.items()
    }
    for place, settings in (tables | {("scheduler",): cluster.spec.scheduler.settings}).items():
        for key, value in settings.items():
            path = (*place, "settings", key)
            if key.lower() in _OWNED[kind]:
                yield Finding(
                    path, "owned-setting", f"hpcdeploy writes {key} itself.", "Remove it."
                )
            elif value.endswith("\\") or (kind == "pbs" and {'"', "'"} <= set(value)):
                message = (
                    f"{_TITLES[kind]} cannot read a backslash at the end, "
                    "nor qmgr both kinds of quote."
                )
                yield Finding(path, "invalid", message, "Remove it.")
