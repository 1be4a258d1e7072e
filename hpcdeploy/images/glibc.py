"""Whether a base's C library is new enough, for the lock and for the libraries that --nv brings in
from the hosts.
"""

from dataclasses import replace

from hpcdeploy import catalog
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.envs import staleness
from hpcdeploy.images.image import Image
from hpcdeploy.spec.cluster import Cluster, groups_of


def check(cluster: Cluster, image: Image, glibc: str) -> list[Problem]:
    """Gives the warnings."""
    path = ("images", "build", image.name, "base")
    if reason := staleness.on_platform(
        image.lock, image.request, replace(image.target, glibc=glibc)
    ):
        message = (
            f"Its glibc {glibc} is too old for the lock: "
            f"{reason.replace('the hosts', 'its libraries')}."
        )
        raise BadInput(
            cluster.document.problem(
                path, "base", message, "Choose a newer base, or set `os` to its own."
            )
        )
    groups = groups_of(cluster.environment_hosts(image.request.name))
    of_hosts = [
        group.declared_system.glibc for group in groups if group.spec.gpus and group.declared_system
    ]
    if (newest := max([glibc, *of_hosts], key=catalog.version)) == glibc:
        return []
    message = f"It has glibc {glibc}, and what --nv brings in from the hosts may need {newest}."
    return [
        cluster.document.problem(
            path, "old-base", message, "Choose a base of the hosts' system.", "warning"
        )
    ]
