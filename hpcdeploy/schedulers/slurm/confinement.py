"""slurm.conf is one file, so one group of nodes can turn a limit off for all. The file has to say so."""

from collections.abc import Iterator

from hpcdeploy.base.problems import Problem
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.schedulers.slurm.hardware import compute_groups
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.lab import in_containers


def unsaid_losses(cluster: Cluster) -> Iterator[Problem]:
    scheduler = cluster.spec.scheduler
    if not scheduler or not cluster.controller or not cluster.controller.manages("scheduler"):
        return
    groups = compute_groups(cluster)
    if scheduler.cgroups is None and not in_containers(cluster):
        for group in conf.without_cgroups(cluster):
            message = (
                f"Its Slurm {conf.version(cluster, group)} cannot use cgroup v2, "
                "so no job on any node would be confined."
            )
            remedy = "Give it Slurm 22.05 or later, or set `scheduler.cgroups: false`."
            yield cluster.document.problem(("nodes", group.name), "unconfined", message, remedy)
    if "selecttypeparameters" in conf.site_settings(cluster):
        return
    if any(group.spec.memory for group in groups):
        for group in (group for group in groups if not group.spec.memory):
            message = "It has no `memory`, so no job on any node would have a limit on memory."
            remedy = "Give its `memory`, or set `scheduler.settings.SelectTypeParameters: CR_Core`."
            yield cluster.document.problem(("nodes", group.name), "unconfined", message, remedy)
