"""One module for each thing that a host gets.

To add a component, write its module and list it here.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal

from hpcdeploy.components import (
    bmcs,
    clock,
    directory,
    environments,
    extras,
    fabric,
    firewall,
    images,
    imex,
    job_keys,
    jobs,
    limits,
    links,
    lmod,
    local_copies,
    logins,
    monitoring,
    names,
    new_homes,
    nfs,
    nvidia,
    prometheus,
    repositories,
    secret_variables,
    selinux,
    storage,
    sysctls,
    users,
    variables,
)
from hpcdeploy.components.component import Component, Site
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.scheduler_folders import FOLDERS, scheduler_module
from hpcdeploy.state.parts import Part, Resources

COMPONENTS: tuple[Component | Literal["schedulers"], ...] = (
    repositories.needrestart,
    repositories.repositories,
    fabric.rdma,
    links.links,
    fabric.interfaces,
    sysctls.tuning,
    sysctls.sysctls,
    names.names,
    firewall.firewall,
    clock.time,
    limits.limits,
    lmod.lmod,
    bmcs.power,
    variables.variables,
    storage.disks,
    nfs.nfs,
    storage.mounts,
    selinux.selinux,
    users.groups,
    users.users,
    directory.directory,
    new_homes.new_homes,
    logins.admin_logins,
    logins.expiry,
    nvidia.nvidia,
    imex.imex,
    "schedulers",
    job_keys.ssh_jobs,
    environments.environments,
    images.images,
    jobs.jobs,
    jobs.image_jobs,
    monitoring.monitoring,
    prometheus.prometheus,
    local_copies.local_copies,
    secret_variables.secret_variables,
    extras.extras,
    nfs.old_exports,
    firewall.old_openings,
)


def all_components() -> Iterator[Component]:
    """With those of every scheduler, so that a cluster which leaves one loses its daemons."""
    for entry in COMPONENTS:
        if isinstance(entry, Component):
            yield entry
            continue
        for kind in FOLDERS:
            for own in scheduler_module(kind, "components").COMPONENTS:
                yield replace(own, scheduler=kind)


def desired_state(
    cluster: Cluster,
    locks: Mapping[str, Lock],
    hosts: Iterable[Host],
    components: Iterable[Component] | None = None,
    closing: Mapping[str, str] | None = None,
) -> list[Part]:
    """A part for every component that a host may have changed.

    An empty one says that the host needs none of it.
    """
    site = Site(cluster, locks, closing or {})
    hosts = list(hosts)
    parts = []
    for component in components or all_components():
        if component.is_declared(cluster):
            own = [
                Part(
                    host.name,
                    component.name,
                    component.section,
                    component.stage(host),
                    Resources.of(component.resources(site, host)),
                )
                for host in hosts
                if host.manages(component.section)
            ]
            parts += nfs.left_to_writers(site, own)
    return parts
