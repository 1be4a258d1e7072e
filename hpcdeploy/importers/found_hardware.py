"""One host's system, CPUs, memory and GPUs, from its evidence."""

import itertools
import re
from typing import get_args

from hpcdeploy import catalog
from hpcdeploy.agent.changes.mig import instances
from hpcdeploy.importers.gpu_kinds import PROFILE, fits
from hpcdeploy.importers.site import Gpus, Layout, Node, system_name
from hpcdeploy.importers.survey import Evidence
from hpcdeploy.spec.models.base import Arch
from hpcdeploy.spec.values import UNKNOWN_GPU

# Under what the checks allow, since the kernel's share of the memory varies between boots.
_MOST_HIDDEN = 0.04


def node_of(name: str, evidence: Evidence) -> Node:
    machine = evidence.machine
    return Node(
        name,
        os=system_name(machine.os_id, machine.os_version),
        arch=machine.arch if machine.arch in get_args(Arch) else None,
        cpus=_layout(evidence.stock.cores, machine.cpus),
        memory=installed_memory(machine.memory),
        gpus=gpus_of(evidence.gpus.out, evidence.instances),
    )


def _layout(cores: list[str], cpus: int) -> int | Layout:
    """Only a count where sockets or cores are unlike each other."""
    sockets, distinct = len({core.partition(":")[0] for core in cores}) or 1, len(set(cores)) or 1
    layout = Layout(sockets, distinct // sockets, len(cores) // distinct)
    return layout if layout.total == cpus == len(cores) else cpus


def installed_memory(seen: int) -> int:
    """The roundest size that the kernel could have shown as `seen`.

    Hosts of one kind then agree to the byte.
    """
    sizes = (-(-seen // 2**power) * 2**power for power in range(41, 19, -1))
    return next((size for size in sizes if size * (1 - _MOST_HIDDEN) <= seen), max(seen, 2**20))


def listed_gpus(listing: str) -> list[tuple[str, str]]:
    """Name and driver branch. nvidia-smi goes on listing the other GPUs when it cannot reach one."""
    return re.findall(r"^([ -~]+), (\d{1,4})\.[\d.]+\s*$", listing, re.MULTILINE)


def gpus_of(listing: str, with_instances: str = "") -> tuple[Gpus, ...]:
    """In device order. `with_instances` is what `nvidia-smi -L` prints."""
    models = [gpu.name if (gpu := catalog.gpu(name)) else name for name, _ in listed_gpus(listing)]
    # A name that could be several of the catalogue's GPUs would not pass `lint`.
    models = [
        UNKNOWN_GPU if len(catalog.gpu_names(m)) > 1 and not catalog.gpu(m) else m
        for m in models[:256]
    ]
    layouts = itertools.chain(instances(with_instances), itertools.repeat([]))
    gpus = [(model, _layout_of(model, own)) for model, own in zip(models, layouts, strict=False)]
    return tuple(
        Gpus(model, len(list(run)), mig=mig) for (model, mig), run in itertools.groupby(gpus)
    )


def _layout_of(model: str, profiles: list[str]) -> tuple[str, ...]:
    """Empty for one that the file cannot say, as where an instance is split further."""
    is_plain = all(re.fullmatch(PROFILE, profile) for profile in profiles)
    return tuple(profiles) if profiles and is_plain and fits(model, profiles) else ()


def gpu_trouble(evidence: Evidence) -> str | None:
    seen, on_bus = len(listed_gpus(evidence.gpus.out)), evidence.stock.gpus_on_bus
    if evidence.gpus.code not in (0, 127) and (seen or on_bus):
        return f"nvidia-smi fails ({evidence.gpus.gist()})"
    if on_bus > seen:
        return f"{on_bus} NVIDIA GPUs are on the PCI bus, and the driver shows {seen}"
    return None
