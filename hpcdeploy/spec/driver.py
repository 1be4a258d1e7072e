"""Which NVIDIA driver a node group gets, and from where."""

from typing import NamedTuple

from hpcdeploy import catalog
from hpcdeploy.spec.cluster import Cluster, Group
from hpcdeploy.spec.cuda import known_gpus
from hpcdeploy.spec.topology import domain_of

_DEBIAN_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}
_FIRST_OPEN, _ONLY_OPEN = (7, 5), (10, 0)
# Before it, NVIDIA did not call its open modules fit for production on every GPU that they run on.
_FIRST_OPEN_BRANCH = 535


class Choice(NamedTuple):
    branch: int
    open_modules: bool
    # The package with the kernel modules, and the one of the other kind.
    modules: str
    rival: str
    others: tuple[str, ...]
    headers: tuple[str, ...]
    # Fabric Manager's package, if the hosts need it and the source has it.
    manager: str | None
    # Slurm's plugin for this driver's NVML, where there is a package of it.
    nvml_plugin: str | None
    # IMEX's package, if some host of the group is in an NVLink domain and the source has it.
    imex: str | None


def gets_driver(cluster: Cluster, group: Group) -> bool:
    return bool(cluster.spec.nvidia and group.spec.gpus and "nvidia" in group.manage)


def takes_open_modules(gpu: catalog.Gpu) -> bool:
    return gpu.capability >= _FIRST_OPEN


def needs_open_modules(gpu: catalog.Gpu) -> bool:
    return gpu.capability >= _ONLY_OPEN or gpu.name.startswith("gh")


def has_switches(cluster: Cluster, group: Group) -> bool:
    """Boards of eight have NVSwitches from the A100 on, and before that those of sixteen."""
    assert cluster.spec.nvidia
    if cluster.spec.nvidia.fabric_manager is not None:
        return cluster.spec.nvidia.fabric_manager
    links = max((gpu.nvlinks or 0 for _, gpu in known_gpus([group])), default=0)
    return bool(links) and group.spec.gpu_count >= (8 if links >= 8 else 16)


def needs_imex(cluster: Cluster, group: Group) -> bool:
    return not domain_of(cluster).keys().isdisjoint(group.spec.hosts)


def obstacle(cluster: Cluster, group: Group, system: catalog.System) -> str | None:
    """Why the system's own packages cannot give the driver, unless another source is named."""
    nvidia = cluster.spec.nvidia
    assert nvidia
    if nvidia.repository:
        return None
    if not system.nvidia_packages:
        return f"{system.name} has no NVIDIA driver of its own."
    if system.nvidia_branch not in (None, catalog.version(nvidia.driver)[0]):
        return f"{system.name} has driver {system.nvidia_branch}, and no {nvidia.driver}."
    if has_switches(cluster, group) and not choice(cluster, group, system).manager:
        return (
            f"{system.name} has no Fabric Manager, which the NVSwitches of nodes.{group.name} need."
        )
    if needs_imex(cluster, group) and not choice(cluster, group, system).imex:
        return f"{system.name} has no IMEX, which the racks of nodes.{group.name} need."
    if nvidia.dcgm or (cluster.spec.monitoring and cluster.spec.monitoring.dcgm_exporter):
        return f"{system.name} has no DCGM."
    return None


def choice(cluster: Cluster, group: Group, system: catalog.System) -> Choice:
    nvidia = cluster.spec.nvidia
    assert nvidia
    branch, gpus = catalog.version(nvidia.driver)[0], [gpu for _, gpu in known_gpus([group])]
    source = (
        f"nvidia-{system.nvidia_distro.rstrip('0123456789')}"
        if nvidia.repository
        else system.nvidia_packages
    )
    row = [row for row in catalog.table("nvidia")[source] if branch >= row["from"]][-1]

    def names(key: str) -> tuple[str, ...]:
        given = row.get(key, [])
        return tuple(
            n.format(b=branch, arch=_DEBIAN_ARCH[group.arch])
            for n in ([given] if isinstance(given, str) else given)
        )

    # A model that the catalogue lacks may be an old one, unless the branch has left those behind.
    all_take = all(map(takes_open_modules, gpus)) and (
        len(gpus) == len(group.spec.gpus) or branch >= 590
    )
    is_open = (
        nvidia.modules == "open" if nvidia.modules else all_take and branch >= _FIRST_OPEN_BRANCH
    )
    modules, rival = (
        names(key)[0] for key in (("open", "proprietary") if is_open else ("proprietary", "open"))
    )
    manager = next(iter(names("manager")), None) if has_switches(cluster, group) else None
    return Choice(
        branch,
        is_open,
        modules,
        rival,
        names("others"),
        names("headers"),
        manager,
        row.get("nvml_plugin"),
        next(iter(names("imex")), None) if needs_imex(cluster, group) else None,
    )
