"""One module for each thing that a host gets. To add a component, write its module and list it here."""

from collections.abc import Iterable, Mapping

from hpcdeploy.components import clock, environments, images, limits, lmod, mtu, munge, names, slurm, users, variables
from hpcdeploy.components.component import Component, Site
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.parts import Part

COMPONENTS = (
    mtu.mtu,
    names.names,
    clock.time,
    limits.limits,
    users.users,
    lmod.lmod,
    variables.variables,
    munge.munge,
    slurm.slurm,
    environments.environments,
    images.images,
)


def desired_state(
    cluster: Cluster, locks: Mapping[str, Lock], hosts: Iterable[Host], components: Iterable[Component] = COMPONENTS
) -> list[Part]:
    """A part for every component that a host may have changed. An empty one says that the host needs none of it."""
    site, hosts = Site(cluster, locks), list(hosts)
    return [
        Part(host.name, component.name, component.section, component.stage(host), tuple(component.wants(site, host)))
        for component in components
        if component.is_declared(cluster)
        for host in hosts
        if host.manages(component.section)
    ]
