"""The programs that Slurm runs around a job. slurm.conf names them for all nodes, so every node has
them.
"""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, template
from hpcdeploy.schedulers.slurm import hardware as slurm_hardware
from hpcdeploy.schedulers.slurm.conf import FOLDER
from hpcdeploy.spec.cluster import Group
from hpcdeploy.spec.traffic import cluster_variables
from hpcdeploy.state.resources import File


def job_hooks(site: Site, group: Group) -> Iterator[File]:
    values = {
        "own": group.spec.variables,
        "inherited": _inherited(site),
        "scratch": group.managed_scratch,
    }
    for key, name in slurm_hardware.hooks(site.cluster).items():
        content = template(f"{name}.sh", **values).encode()
        yield File(
            name=f"{FOLDER}/{name}", content=content, mode=0o755, private=key == "TaskProlog"
        )


def _inherited(site: Site) -> dict[str, list[str]]:
    """The values that a job may have brought from the submitting host without its owner having
    chosen them.
    """
    tables = [
        cluster_variables(site.cluster),
        *(group.spec.variables for group in site.cluster.groups.values()),
    ]
    return {
        name: sorted({table[name] for table in tables if name in table})
        for table in tables
        for name in table
    }
