"""Facts as data: GPUs, CUDA, operating systems and links."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import yaml

from hpcdeploy.base.gpu_names import gpu_key as gpu_key

Version = tuple[int, ...]

# The id that Debian reserves for Slurm. It is used on every system, because it must be the same on
# all hosts.
SLURM_UID = 64030


def version(text: str) -> Version:
    return tuple(int(part) for part in text.split("."))


def _read(path: Path) -> Any:
    return yaml.load(path.read_bytes(), yaml.CSafeLoader)


@cache
def table(name: str) -> Any:
    return _read(Path(__file__).with_name(f"{name}.yaml"))


class System(NamedTuple):
    name: str
    release: list[str]
    glibc: str
    slurm: str
    # Whether that Slurm has the plugin by which srun starts Open MPI.
    pmix: bool
    installer: Literal["apt", "dnf"]
    lab_base: str
    chrony_conf: str
    chrony_service: str
    packages: dict[str, list[str]]
    # The name and the key of NVIDIA's repository for it, and the entry of nvidia.yaml with its own
    # packages.
    nvidia_distro: str
    nvidia_key: str
    nvidia_packages: str | None
    # The one driver branch that it has, if it has only one.
    nvidia_branch: int | None
    codename: str = ""
    module_streams: bool = False

    def in_the_lab(self) -> "System":
        """It keeps its names, but has the programs of the Debian that it is made from."""
        base = systems()[self.lab_base]
        return self._replace(glibc=base.glibc, slurm=base.slurm)

    def is_release(self, os_id: str, version_id: str) -> bool:
        return os_id == self.release[0] and f"{version_id}.".startswith(f"{self.release[1]}.")


@cache
def systems() -> dict[str, System]:
    return {name: System(name, **row) for name, row in table("systems").items()}


class Gpu(NamedTuple):
    name: str
    first_cuda: Version
    last_cuda_family: int | None
    memory: int
    # Peaks, in bytes or operations a second.
    bandwidth: float
    flops: float | None
    nvlink: float | None
    pcie: float
    nvlinks: int | None = None
    lanes: int = 16
    capability: Version = ()
    first_driver: int = 0
    last_driver: int | None = None
    # The GB in the names of its MIG profiles.
    mig: tuple[int, ...] = ()
    # To the RAM, where that is not over PCIe.
    to_cpu: float | None = None
    # What healthy hosts were seen to give, by the name of the figure in gpus.yaml.
    published: Mapping[str, float] = MappingProxyType({})

    @property
    def host_link(self) -> float:
        return self.to_cpu or self.pcie * self.lanes / 16

    def __hash__(self) -> int:
        return hash(self.name)


def pcie_bandwidth(generation: int) -> float:
    """Of 16 lanes, in bytes a second each way."""
    return 15.75e9 * 2.0 ** (generation - 3)


@cache
def gpus() -> dict[str, Gpu]:
    """Every GPU, under its own name and under the key of each name that nvidia-smi gives it."""
    found: dict[str, Gpu] = {}
    for name, row in table("gpus").items():
        cuda = table("cuda")["capabilities"][row["cc"]]
        entry = Gpu(
            name,
            version(cuda["first"]),
            cuda.get("last"),
            memory=row["mib"] * 2**20,
            bandwidth=row["gbps"] * 1e9,
            flops=row.get("tflops", 0) * 1e12 or None,
            nvlink=row.get("nvlink", 0) * 1e9 or None,
            pcie=pcie_bandwidth(row["pcie"]),
            nvlinks=row.get("links"),
            lanes=row.get("lanes", 16),
            capability=version(row["cc"]),
            first_driver=cuda["driver"],
            last_driver=cuda.get("last_driver"),
            mig=tuple(row.get("mig", ())),
            to_cpu=row.get("c2c", 0) * 1e9 or None,
            published=row.get("published", {}),
        )
        found |= {gpu_key(alias): entry for alias in (name, *row["names"])}
    return found


def gpu(model: str) -> Gpu | None:
    return gpus().get(gpu_key(model))


def gpu_names(start: str = "") -> list[str]:
    """The catalogue's own names, or those of them that `start` is short for."""
    return sorted(
        {
            gpu.name
            for gpu in gpus().values()
            if not start or gpu.name.startswith(f"{gpu_key(start)}-")
        }
    )


def cuda_families() -> dict[int, int]:
    """CUDA major versions, newest first, each with the lowest driver branch that runs it."""
    return dict(table("cuda")["families"])


class Link(NamedTuple):
    largest: int
    datagram: int | None = None


def link(kind: str) -> Link:
    return Link(**table("links")[kind])
