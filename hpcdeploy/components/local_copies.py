"""A copy of an environment on a compute host's own disk, mounted over the shared one.

Every path stays the same, so a host that lacks the copy runs the same job from shared storage.
"""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.components.environments import names_on
from hpcdeploy.envs import request
from hpcdeploy.envs.kit import kit
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import File, Resource, Service


@component("environments", "site")
def local_copies(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    storage = cluster.storage_of(host, cluster.prefix)
    if host.has("compute") and storage and cluster.spec.storage[storage].server != host.name:
        for name in names_on(site, host):
            if cluster.spec.environments[name].local_copy:
                yield from _copy(site, name, request.PLATFORMS[host.group.arch])


@shared_by_hosts
def _copy(site: Site, name: str, platform: str) -> tuple[Resource, ...]:
    cluster = site.cluster
    unit = f"hpcdeploy-copy-{name}"
    values = {
        "name": name,
        "shared": f"{cluster.prefix}/envs/{name}",
        "version": kit(site.locks[name], platform).version,
        "disk": cluster.spec.environments[name].local_copy,
        "script": f"{state_folder(cluster)}/{unit}.sh",
    }
    files = (
        File(name=str(values["script"]), content=template("local-copy.sh", **values).encode()),
        File(
            name=f"/etc/systemd/system/{unit}.service",
            content=template("local-copy.service", **values).encode(),
        ),
    )
    service = Service(
        name=unit,
        stamp=site.stamp(unit),
        inputs=tuple(file.name for file in files),
        current=f"findmnt -M {values['shared']}/{values['version']} >/dev/null",
        cost="live",
    )
    return *files, service
