"""What the simulated GPUs of a lab host are, in the form that the stand-in for nvidia-smi reads."""

import hashlib
import uuid

from hpcdeploy import catalog
from hpcdeploy.spec import topology
from hpcdeploy.spec.cluster import Cluster, Host

# By the lowest compute capability.
_ARCHITECTURES = {
    (10, 0): "Blackwell",
    (9, 0): "Hopper",
    (8, 9): "Ada Lovelace",
    (8, 0): "Ampere",
    (7, 5): "Turing",
    (0,): "Volta",
}
_LINK_SPEEDS = {"Blackwell": 53.125, "Hopper": 26.562, "Ampere": 25}
# For a model that the catalogue lacks.
_PLAIN = "t4"
_Values = dict[str, object]


def describe(cluster: Cluster, host: Host) -> str:
    """A line for each GPU."""
    version = cluster.spec.nvidia.driver if cluster.spec.nvidia else "580"
    branch = catalog.version(version)[0]
    cuda = max(
        (own for own, first in catalog.cuda_families().items() if first <= branch), default=10
    )
    driver: _Values = {
        "driver": version if "." in version else f"{version}.0.1",
        "cuda": f"{cuda}.0",
    }
    models = [entry.model for entry in host.group.spec.gpus for _ in range(entry.count)]
    lines = []
    for index, model in enumerate(models):
        own = _uuid(f"{host.name} {index}")
        values = driver | _of_model(model) | _of_fabric(cluster, host, model, own)
        values |= {"uuid": f"GPU-{own}", "serial": f"{own.int % 10**13:013}"}
        values["pdi"] = f"0x{own.hex[:16]}"
        lines.append("\t".join(f"{name}={value}" for name, value in values.items()))
    return "\n".join(lines) + "\n"


def has_switch_ports(host: Host) -> bool:
    """HGX boards from Blackwell on reach their NVSwitches through InfiniBand ports."""
    models = filter(None, (catalog.gpu(entry.model) for entry in host.group.spec.gpus))
    return any(m.capability >= (10, 0) and m.nvlinks and not m.to_cpu for m in models)


def _uuid(text: str) -> uuid.UUID:
    return uuid.UUID(bytes=hashlib.sha256(text.encode()).digest()[:16])


def _of_model(name: str) -> _Values:
    known = catalog.gpu(name)
    model = known or catalog.gpus()[_PLAIN]
    row = catalog.table("gpus")[model.name]
    architecture = next(own for first, own in _ARCHITECTURES.items() if model.capability >= first)
    values: _Values = {
        "name": f"NVIDIA {row['names'][0]}" if known else " ".join(name.split()),
        "architecture": architecture,
        "capability": row["cc"],
        "mib": row["mib"],
        "generation": row["pcie"],
        "mig": "Disabled" if model.mig else "N/A",
        "links": model.nvlinks or 0,
        "link_speed": _LINK_SPEEDS.get(architecture, 25.781),
        # What a load measures on a healthy one.
        "compute": model.published.get("compute", (model.flops or 1e14) / 1e12 * 0.8),
        "memory": model.published.get("memory", model.bandwidth / 1e9 * 0.85),
        "transfer": model.published.get("transfer", model.host_link / 1e9 * 0.85),
    }
    return values | ({"c2c": "Enabled", "addressing": "ATS"} if model.to_cpu else {})


def _of_fabric(cluster: Cluster, host: Host, name: str, own: uuid.UUID) -> _Values:
    """GPUs register with a fabric from Hopper on. Only in a rack does it reach past the host."""
    model = catalog.gpu(name)
    if not model or not model.nvlinks or model.capability < (9, 0):
        return {}
    values: _Values = {
        "fabric": "Completed",
        "fabric_status": "Success",
        "clique": 0,
        "domain": uuid.UUID(int=0),
    }
    if not (domain := topology.domain_of(cluster).get(host.name)):
        return values
    rack, tray = _uuid(domain), topology.domains(cluster)[domain].index(host.name)
    return values | {
        "clique": 32766,
        "domain": rack,
        "chassis": f"{rack.int % 10**13:013}",
        "tray": tray,
        "host_id": 1,
        "peer": "Switch Connected",
        "guid": f"0x{own.hex[16:]}",
        "fabric_health": "Healthy",
        "fabric_bandwidth": "Full",
        "fabric_flag": "False",
    }
