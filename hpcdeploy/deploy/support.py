"""What a valid file may say and `apply` cannot deploy. It is refused, never ignored."""

from collections.abc import Iterator

from hpcdeploy.base.problems import Problem
from hpcdeploy.spec import driver
from hpcdeploy.spec.cluster import Cluster, groups_of
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.gpus import SOURCE_REMEDY
from hpcdeploy.spec.scheduler_folders import setup_of


def unsupported(cluster: Cluster) -> list[Problem]:
    problems = [
        *_combinations(cluster),
        *_missing_drivers(cluster),
        *setup_of(cluster).unsupported(cluster),
    ]
    return sorted(problems, key=lambda problem: problem.line or 0)


def unknown_systems(cluster: Cluster) -> list[Problem]:
    return [
        cluster.document.problem(
            ("nodes", name), "no-os", "Its packages cannot be chosen.", "Set `os`."
        )
        for name, group in cluster.groups.items()
        if group.needs_packages and not group.system
    ]


def _missing_drivers(cluster: Cluster) -> list[Problem]:
    """A lab goes without."""
    groups = [
        g
        for g in cluster.groups.values()
        if driver.gets_driver(cluster, g) and cluster.connection != "lab"
    ]
    obstacles = dict.fromkeys(
        driver.obstacle(cluster, group, group.system) for group in groups if group.system
    )
    return [
        cluster.document.problem(("nvidia", "driver"), "no-driver", said, SOURCE_REMEDY)
        for said in obstacles
        if said
    ]


def _combinations(cluster: Cluster) -> Iterator[Problem]:
    def problem(path: KeyPath, message: str, remedy: str) -> Problem:
        return cluster.document.problem(path, "unsupported", message, remedy)

    controller = cluster.controller
    needed = {"base", "scheduler"} if cluster.queue and cluster.queue.starts_ranks else {"base"}
    for name, group in cluster.groups.items():
        joins = cluster.queue and "scheduler" in group.manage
        if joins and controller and not controller.manages("scheduler"):
            message = "This version cannot join hosts to a controller that it does not manage."
            yield problem(("nodes", name), message, "Manage `scheduler` on both, or on neither.")
        if group.spec.variables and not needed <= group.manage:
            message = (
                "A group's variables reach jobs only where `base` and `scheduler` are managed."
            )
            yield problem(
                ("nodes", name, "variables"), message, "Move them to the cluster's `variables`."
            )
    for name in cluster.spec.environments:
        sharing = [
            host
            for host in cluster.environment_hosts(name)
            if cluster.storage_of(host, cluster.prefix)
        ]
        if len({group.arch for group in groups_of(sharing)}) > 1:
            message = (
                "Hosts of different architectures cannot share one environment in a shared prefix."
            )
            yield problem(("environments", name), message, "Declare one for each, with `nodes`.")
