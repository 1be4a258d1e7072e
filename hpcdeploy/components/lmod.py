"""The `module` command."""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, packages
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Resource


@component("base")
def lmod(site: Site, host: Host) -> Iterator[Resource]:
    if (site.cluster.spec.environments or site.cluster.spec.images) and host.has(
        "controller", "login", "compute"
    ):
        yield from packages(host, "lmod")
