"""Clocks agree, as munge needs.

The controller serves its time, so that holds with no route out too.
"""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, packages, system_of
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Block, Resource, Service, excused

# Who may ask the controller for the time, where the file declares no network.
_PRIVATE = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"]


@component("base")
def time(site: Site, host: Host) -> Iterator[Resource]:
    cluster, system = site.cluster, system_of(host)
    lines = [f"server {server} iburst" for server in cluster.spec.time.servers]
    if host is cluster.controller:
        subnets = [str(network.subnet) for _, network in sorted(cluster.spec.networks.items())]
        lines += ["local stratum 10", *(f"allow {subnet}" for subnet in subnets or _PRIVATE)]
    elif cluster.controller:
        lines.append(f"server {cluster.controller.ssh_address or cluster.controller.name} iburst")
    yield from packages(host, "chrony")
    if lines:
        yield Block(name=system.chrony_conf, text="\n".join(lines))
    yield Service(
        name=system.chrony_service,
        stamp=site.stamp("chrony"),
        inputs=(system.chrony_conf,),
        ready="chronyc -n tracking",
        unless=excused("a container has its machine's clock"),
    )
