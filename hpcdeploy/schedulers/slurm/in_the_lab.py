"""A lab's hosts get the release in `scheduler.version` from a repository of its own."""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, system_of
from hpcdeploy.components.repositories import source
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.lab import REPOSITORY, later_slurm
from hpcdeploy.spec.models.system import Repository
from hpcdeploy.state.resources import Resource


@component("scheduler")
def lab_slurm(site: Site, host: Host) -> Iterator[Resource]:
    if later := later_slurm(site.cluster, system_of(host)):
        url = f"file:{REPOSITORY}/{later.folder}"
        yield source(
            site, "apt", "lab-slurm", Repository.model_construct(url=url, signed=False), None
        )
