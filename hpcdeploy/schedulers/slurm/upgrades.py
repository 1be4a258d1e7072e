"""Slurm reads the state of its last few releases, and talks to their daemons.

Anything else is refused.
"""

import contextlib
import shlex
from collections.abc import Iterator

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.base.problems import Problem
from hpcdeploy.catalog import slurm as facts
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.schedulers.slurm import conf as slurm_conf
from hpcdeploy.spec.cluster import Cluster


def questions(cluster: Cluster) -> list[Run]:
    """For the controller."""
    if not cluster.controller or not cluster.controller.manages("scheduler"):
        return []
    folder = slurm_conf.setting(cluster, "StateSaveLocation")
    return [slurm.state_protocol(folder), Run(shlex.join(["cat", "--", f"{folder}/clustername"]))]


def saved_name(cluster: Cluster, controller: Answers | None) -> str | None:
    """The cluster's name in the saved state: empty if there is no state, and None if not known."""
    with contextlib.suppress(Unknown):
        if controller and (asked := questions(cluster)):
            # From 24.11 on, the cluster's id follows.
            saved = controller[asked[1]]
            return "" if saved.code else saved.out.partition("|")[0].strip()
    return None


def way(old: facts.Release, new: facts.Release) -> str:
    """In the fewest steps that Slurm supports."""
    stops = [old]
    while not new.accepts(stops[-1]):
        stops.append(max(release for release in facts.releases() if release.accepts(stops[-1])))
    return f"Upgrade to {' and then to '.join(stop.name for stop in stops[1:])} first"


def refusals(cluster: Cluster, controller: Answers | None) -> Iterator[Problem]:
    if not (asked := questions(cluster)) or not cluster.controller:
        return
    saved_as = saved_name(cluster, controller)
    if saved_as and saved_as.lower() != cluster.name.lower():
        message = (
            f"Slurm's saved state is of the cluster {saved_as}, and starts under no other name."
        )
        remedy = f"Write `name: {saved_as}`."
        yield cluster.document.problem(("name",), "other-cluster", message, remedy)
    if not (wanted := facts.release(slurm_conf.version(cluster, cluster.controller.group))):
        return
    key = (
        ("scheduler", "version")
        if cluster.spec.scheduler and cluster.spec.scheduler.version
        else ("os",)
    )
    with contextlib.suppress(Unknown):
        protocol = controller[asked[0]].out.strip() if controller else ""
        saved = next(
            (release for release in facts.releases() if str(release.protocol) == protocol), None
        )
        if saved and not wanted.accepts(saved):
            message = (
                f"The controller's saved state is of Slurm {saved.name}, "
                f"which {wanted.name} cannot read."
            )
            remedy = (
                way(saved, wanted) if saved < wanted else "Slurm cannot go back. Keep the version"
            )
            remedy += (
                ", or empty the queue, stop slurmctld, move its StateSaveLocation aside "
                "and pass `--adopt scheduler`."
            )
            yield cluster.document.problem(key, "slurm-upgrade", message, remedy)
    for name, group in cluster.groups.items():
        joins = "scheduler" in group.manage and {"compute", "login"} & set(group.spec.roles)
        if (
            joins
            and (own := facts.release(slurm_conf.version(cluster, group)))
            and not wanted.accepts(own)
        ):
            message = (
                f"These hosts get Slurm {own.name}, "
                f"which cannot join a controller with {wanted.name}."
            )
            remedy = (
                "Give all hosts one Slurm from your own repository, "
                "and name it in `scheduler.version`."
            )
            yield cluster.document.problem(("nodes", name, "os"), "slurm-upgrade", message, remedy)
