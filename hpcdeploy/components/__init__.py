"""One module for each thing that a host gets.

To add a component, write its module and list it here.
"""

from collections.abc import Iterable, Mapping

from hpcdeploy.components import (
    clock,
    directory,
    environments,
    extras,
    fabric,
    firewall,
    gridengine,
    images,
    jobs,
    limits,
    links,
    lmod,
    monitoring,
    munge,
    names,
    nfs,
    nvidia,
    pbs,
    repositories,
    selinux,
    slurm,
    ssh_jobs,
    storage,
    sysctls,
    users,
    variables,
)
from hpcdeploy.components.component import Component, Site
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import Resource

COMPONENTS = (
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
    variables.variables,
    storage.disks,
    nfs.nfs,
    storage.mounts,
    selinux.selinux,
    users.users,
    directory.directory,
    nvidia.nvidia,
    munge.munge,
    slurm.slurm,
    gridengine.gridengine,
    pbs.pbs,
    ssh_jobs.ssh_jobs,
    environments.environments,
    images.images,
    jobs.jobs,
    jobs.image_jobs,
    monitoring.monitoring,
    extras.extras,
    nfs.old_exports,
    firewall.old_openings,
)


def _each_once(resources: Iterable[Resource]) -> tuple[Resource, ...]:
    """Two volumes, say, may need the same package."""
    return tuple({resource.id: resource for resource in resources}.values())


def desired_state(
    cluster: Cluster,
    locks: Mapping[str, Lock],
    hosts: Iterable[Host],
    components: Iterable[Component] = COMPONENTS,
) -> list[Part]:
    """A part for every component that a host may have changed.

    An empty one says that the host needs none of it.
    """
    site, hosts = Site(cluster, locks), list(hosts)
    return [
        Part(
            host.name,
            component.name,
            component.section,
            component.stage(host),
            _each_once(component.wants(site, host)),
        )
        for component in components
        if component.is_declared(cluster)
        for host in hosts
        if host.manages(component.section)
    ]
