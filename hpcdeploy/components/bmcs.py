"""What the controller needs to reach the hosts' BMCs."""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, packages
from hpcdeploy.spec.bmcs import bmcs_of
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Resource


@component("base")
def power(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    if host is cluster.controller and any(b.protocol == "ipmi" for b in bmcs_of(cluster).values()):
        yield from packages(host, "ipmi")
