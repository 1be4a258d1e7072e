"""Where a cluster's lab lies, and of which kind it is."""

import hashlib
import os
from pathlib import Path

from hpcdeploy.catalog import System, slurm
from hpcdeploy.spec.cluster import Cluster

LABS = Path("/var/lib/hpcdeploy-lab")
VM_MARK = "vm"
# On a lab's hosts. Among the system's own folders, where `init --discover` does not take it for
# shared storage.
REPOSITORY = "/var/lib/lab-packages"


def lab_folder(cluster: Cluster) -> Path:
    """A lab belongs to a cluster's name and to the folder of its file, as its locks do."""
    return LABS / f"{cluster.name[:20]}-{_mark(cluster.folder)}"


def in_containers(cluster: Cluster) -> bool:
    """Whether the hosts are a lab's, and have no kernel of their own."""
    return cluster.connection == "lab" and not os.path.exists(lab_folder(cluster) / VM_MARK)


def later_slurm(cluster: Cluster, system: System) -> slurm.LabRelease | None:
    """The release that a lab's hosts get in place of their system's."""
    scheduler = cluster.spec.scheduler
    if cluster.connection != "lab" or cluster.scheduler != "slurm" or system.installer != "apt":
        return None
    if not scheduler or scheduler.packages or not scheduler.version:
        return None
    if not (wanted := slurm.release(scheduler.version)):
        return None
    return slurm.lab_releases(system.lab_base).get(wanted.name)


def labs_beside(file: Path) -> dict[str, Path]:
    """The labs that are up for files in the same folder, by their cluster's name."""
    mark = _mark(file.absolute().parent.resolve())
    return {
        config.parent.name.removesuffix(f"-{mark}"): config.parent
        for config in sorted(LABS.glob(f"*-{mark}/ssh_config"))
    }


def _mark(folder: Path) -> str:
    return hashlib.sha256(bytes(folder)).hexdigest()[:8]
