"""What `lint` finds in a file that names Grid Engine."""

from hpcdeploy.schedulers.qsub_rules import inexpressible, lacks, unwritable
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import MANAGE, Finding, Findings, rule
from hpcdeploy.spec.rules.scheduler import configured
from hpcdeploy.spec.scheduler_folders import packages_of


@rule(*MANAGE)
def grid_engine_can_express_the_file(cluster: Cluster) -> Findings:
    # From sge_types(5).
    remedy = "Start it with a letter, and avoid none, all and template."
    yield from inexpressible(cluster, r"(?!(?i:none|all|template)$)[A-Za-z].*", remedy)
    if cluster.spec.scheduler and cluster.spec.scheduler.packages:
        yield lacks(cluster, ("scheduler", "packages"), "other packages")
    if not configured(cluster):
        return
    for name, partition in cluster.partitions.items():
        if partition.priority:
            path = ("scheduler", "partitions", name, "priority")
            yield lacks(cluster, path, "priorities of queues")
    for name, group in cluster.groups.items():
        joins = "scheduler" in group.manage and set(group.spec.roles) != {"storage"}
        if joins and group.system and "gridengine-exec" not in packages_of(group.system):
            place = ("nodes", name, "os") if group.spec.os else ("os",)
            message = f"{group.system.name} has no Grid Engine."
            yield Finding(place, "conflict", message, "Use Debian or Ubuntu.")


@rule()
def native_keys_can_be_set(cluster: Cluster) -> Findings:
    owned = ("hostlist", "hostname", "qname")
    return unwritable(cluster, owned, r"\\$", "a backslash at the end")
