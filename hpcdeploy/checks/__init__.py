"""Checks: probes gather evidence, and pure functions judge it. To add one, write its function and list it here."""

from collections.abc import Callable, Collection, Iterable, Sequence

from hpcdeploy import catalog
from hpcdeploy.checks import environments, gpus, hosts, mpi, network, scheduler
from hpcdeploy.checks.result import Result
from hpcdeploy.checks.survey import Survey
from hpcdeploy.problems import Problem
from hpcdeploy.spec.cluster import Cluster

CHECKS: dict[str, Callable[[Survey], Iterable[Result]]] = {
    "host.os": hosts.system,
    "host.cpus": hosts.cpus,
    "host.memory": hosts.memory,
    "host.users": hosts.users,
    "storage.mounted": hosts.mounts,
    "gpu.count": gpus.count,
    "gpu.model": gpus.model,
    "net.mtu.link": network.link_mtu,
    "net.mtu.path": network.path_mtu,
    "scheduler.nodes": scheduler.nodes,
    "scheduler.job": scheduler.job,
    "env.smoke": environments.smoke_tests,
    "mpi.allreduce": mpi.allreduce,
}


def unsupported_overrides(cluster: Cluster) -> list[Problem]:
    """A threshold for a check that cannot run would be a promise that nothing keeps."""
    return [
        cluster.document.problem(
            ("checks", name), "unsupported", "This version does not have that check.", "Remove it."
        )
        for name, override in cluster.spec.checks.items()
        if override.min and name in catalog.check_units() and name not in CHECKS
    ]


def run_checks(survey: Survey, only: Collection[str], doing: Callable[[str], None]) -> Sequence[Result]:
    results = list(hosts.reachable(survey))
    for name, check in CHECKS.items():
        if only and name.partition(".")[0] not in only:
            continue
        if (override := survey.cluster.spec.checks.get(name)) and override.skip:
            results.append(Result(name, "skip", (), override.skip))
        else:
            doing(f"Checking {name}")
            results += check(survey)
    # A group that was asked for by name and has nothing to say must not pass in silence.
    silent = sorted(set(only) - {result.id.partition(".")[0] for result in results})
    return [
        *results,
        *(Result(group, "skip", (), "No check of this group could run on this cluster.") for group in silent),
    ]
