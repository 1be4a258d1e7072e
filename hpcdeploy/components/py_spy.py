"""py-spy, with which a job's watcher reads the stacks of its ranks, also inside an image."""

from collections.abc import Iterator

from hpcdeploy.components import environments
from hpcdeploy.components.component import Site, shared_by_hosts
from hpcdeploy.envs.kit import kit
from hpcdeploy.envs.request import PLATFORMS, PY_SPY
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, Folder, Resource


def py_spy(site: Site, host: Host) -> Iterator[Resource]:
    if PY_SPY in site.locks and host.has("compute"):
        storage = site.cluster.storage_of(host, site.cluster.prefix)
        yield from _installed(site, host.group.arch, storage)


@shared_by_hosts
def _installed(site: Site, arch: str, storage: str | None) -> tuple[Resource, ...]:
    parent = f"{site.cluster.prefix}/{PY_SPY}"
    contents = kit(site.locks[PY_SPY], PLATFORMS[arch])
    link = f"{parent}/{arch}"
    return (
        Folder(name=parent, owner=None, storage=storage),
        environments.installation(f"py-spy for {arch}", parent, contents, (), storage),
        Command(
            name=f"publish py-spy for {arch}",
            guard=f'[ "$(readlink {link})" = {contents.version} ]',
            script=f"ln -sfn {contents.version} {link}",
            storage=storage,
        ),
    )
