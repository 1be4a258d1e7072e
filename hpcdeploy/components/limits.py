"""RDMA and NCCL lock large buffers in memory.

Jobs get their limit from slurmd, and logins from here.
"""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import File, Resource


@component("base")
def limits(site: Site, host: Host) -> Iterator[Resource]:
    if host.has("compute", "login"):
        yield _limits(site)


@shared_by_hosts
def _limits(site: Site) -> File:
    return File(
        name="/etc/security/limits.d/90-hpcdeploy.conf", content=template("limits.conf").encode()
    )
