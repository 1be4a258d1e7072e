"""Which CUDA versions a set of hosts can run."""

from collections.abc import Iterable

from hpcdeploy import catalog
from hpcdeploy.spec.cluster import Cluster, Group


def obstacle(cluster: Cluster, groups: Iterable[Group], cuda: str) -> tuple[str, str] | None:
    """Why these groups cannot run `cuda` (`12` or `12.9`), as a message and a remedy."""
    wanted, families = catalog.version(cuda), catalog.cuda_families()
    if wanted[0] not in families:
        return (
            f"CUDA {cuda} is not supported.",
            f"Choose a version of CUDA {', '.join(map(str, families))}.",
        )
    # The GPUs first, since a newer driver would not help them.
    for group, gpu in known_gpus(groups):
        if gpu.last_cuda_family and wanted[0] > gpu.last_cuda_family:
            return (
                f"CUDA {cuda} cannot run on the {gpu.name} of nodes.{group}.",
                f"Choose CUDA {gpu.last_cuda_family}.",
            )
        if wanted < gpu.first_cuda[: len(wanted)]:
            first = ".".join(map(str, gpu.first_cuda))
            return (
                f"CUDA {cuda} is older than the {gpu.name} of nodes.{group}.",
                f"Choose CUDA {first} or later.",
            )
    driver = catalog.version(cluster.spec.nvidia.driver)[0] if cluster.spec.nvidia else None
    if driver is not None and driver < families[wanted[0]]:
        older = next(
            (
                f" or choose CUDA {family}"
                for family, lowest in families.items()
                if driver >= lowest
            ),
            "",
        )
        message = (
            f"CUDA {cuda} needs driver {families[wanted[0]]} or later, "
            f"and nvidia.driver is {driver}."
        )
        return message, f"Raise the driver{older}."
    return None


def known_gpus(groups: Iterable[Group]) -> list[tuple[str, catalog.Gpu]]:
    return [
        (group.name, gpu)
        for group in groups
        for entry in group.spec.gpus
        if (gpu := catalog.gpu(entry.model))
    ]


def usable_families(cluster: Cluster, groups: list[Group]) -> list[int]:
    """The major versions that the driver and every GPU allow, newest first."""
    return [
        family for family in catalog.cuda_families() if not obstacle(cluster, groups, str(family))
    ]
