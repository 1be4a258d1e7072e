"""What the cluster file says of a node. Hosts of one group get the same, and share one program."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuModel:
    """What the catalogue says of a model."""

    # The narrowest PCIe link that is normal for it.
    lanes: int
    # Of each GPU, for a model that sits on a board which links them all.
    nvlinks: int | None = None
    # How many such GPUs a whole board has.
    on_board: int = 8


@dataclass(frozen=True)
class ExpectedGpus:
    count: int
    driver: str | None = None
    # By the key of the name that nvidia-smi gives. An empty key stands for every name.
    models: tuple[tuple[str, GpuModel], ...] = ()
    # Whether the file splits some of them into instances.
    has_mig: bool = False


@dataclass(frozen=True)
class ExpectedImex:
    # False where Slurm makes one for each job.
    needs_channel: bool


@dataclass(frozen=True)
class ExpectedMount:
    name: str
    path: str


@dataclass(frozen=True)
class ExpectedNetwork:
    name: str
    subnet: str
    mtu: int | None = None


@dataclass(frozen=True)
class ExpectedFabric:
    name: str
    # None for the adapters of a GPU host, where the file declares no fabric.
    kind: str | None = None
    adapters: tuple[str, ...] = ()
    subnet: str | None = None
    gbits: float | None = None
    mtu: int | None = None
    is_the_only_one: bool = True


@dataclass(frozen=True)
class SiteCommand:
    check: str
    run: str
    nagios: bool = False
    remedy: str | None = None


@dataclass(frozen=True)
class Expected:
    gpus: ExpectedGpus | None = None
    mounts: tuple[ExpectedMount, ...] = ()
    networks: tuple[ExpectedNetwork, ...] = ()
    local_folders: tuple[str, ...] = ()
    # The ids of the checks that the file turns off.
    skip: tuple[str, ...] = ()
    # Whether the host has no role in which it might serve shared storage.
    is_client: bool = False
    fabrics: tuple[ExpectedFabric, ...] = ()
    site_commands: tuple[SiteCommand, ...] = ()
    # Only on a host of an NVLink domain.
    imex: ExpectedImex | None = None

    @property
    def gpu_count(self) -> int:
        return self.gpus.count if self.gpus else 0
