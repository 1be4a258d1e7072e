"""Tells NCCL and UCX which of this host's interfaces and adapters lead to the other hosts."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpcdeploy.agent.changes.links import Device, device_in, devices
from hpcdeploy.agent.changes.steps import Step, text_of, writing

NCCL_CONF, UCX_FOLDER = "/etc/nccl.conf", "/etc/ucx"
_BEGIN, _END = "# BEGIN hpcdeploy\n", "# END hpcdeploy\n"


class Rail(NamedTuple):
    subnet: str
    # Without them, the host finds its own.
    adapters: tuple[str, ...] = ()


def _adapters_of(device: Device, present: dict[str, Device], root: str) -> list[str]:
    folders = sorted(glob.glob(f"{root}/sys/class/infiniband/*"))
    # Soft-RoCE has no device, and names its interface in `parent`.
    own = [
        os.path.basename(folder)
        for folder in folders
        if os.path.exists(f"{folder}/device/net/{device.name}")
        or (text_of(f"{folder}/parent") or "").strip() == device.name
    ]
    return own or [
        name
        for low in device.below
        if low in present
        for name in _adapters_of(present[low], present, root)
    ]


def _port(adapter: str, root: str) -> str:
    """The first that is cabled."""
    states = sorted(glob.glob(f"{root}/sys/class/infiniband/{adapter}/ports/*/phys_state"))
    return next((path.split("/")[-2] for path in states if "LinkUp" in (text_of(path) or "")), "1")


def _attribute(adapter: str, name: str, root: str) -> str:
    return (text_of(f"{root}/sys/class/infiniband/{adapter}/{name}") or "").strip()


def _leads_to_nvswitch(folder: str) -> bool:
    """HGX B200 and B300 have four such functions, of the same model as their rails."""
    try:
        with open(f"{folder}/device/vpd", "rb") as vpd:
            return b"SW_MNG" in vpd.read()
    except OSError:
        return False


def _infiniband_rails(root: str) -> list[str]:
    """The InfiniBand adapters of the model that the host has most of. Others are for storage.

    It goes by nothing that a fault changes, so a rail that is down or slow stays in the list.
    """
    models: dict[str, list[str]] = {}
    for folder in sorted(glob.glob(f"{root}/sys/class/infiniband/*")):
        name = os.path.basename(folder)
        is_virtual = os.path.exists(f"{folder}/device/physfn")
        layer = _attribute(name, f"ports/{_port(name, root)}/link_layer", root)
        if layer == "InfiniBand" and not is_virtual and not _leads_to_nvswitch(folder):
            models.setdefault(_attribute(name, "device/device", root), []).append(name)
    most = max(map(len, models.values()), default=0)
    return [name for names in models.values() if len(names) == most for name in names]


def _adapters(rails: Sequence[Rail], present: dict[str, Device], root: str) -> list[str]:
    adapters: list[str] = []
    addressed: list[str] = []
    for rail in rails:
        adapters += rail.adapters
        for name, device in present.items():
            if not rail.adapters and device_in(rail.subnet, {name: device}):
                own = addressed if device.infiniband else adapters
                own += _adapters_of(device, present, root)
    # InfiniBand needs no address on a rail, and a site often gives one to the first alone. Where
    # most have one, the rest are for something else.
    if addressed and not any(rail.adapters for rail in rails):
        every = _infiniband_rails(root)
        if 2 * len(set(addressed).intersection(every)) <= len(every):
            addressed = every or addressed
    return list(dict.fromkeys([*addressed, *adapters]))


def _marked(path: str, values: dict[str, str]) -> Iterator[Step]:
    """A key that the site has in the file stays the site's."""
    now = text_of(path) or ""
    others = re.sub(f"(?s){_BEGIN}.*?{_END}", "", now)
    lines = [
        f"{key}={value}\n"
        for key, value in values.items()
        if not re.search(rf"(?m)^\s*{key}\s*=", others)
    ]
    # At the top, where no section of UCX's file can have begun.
    if (text := "".join([_BEGIN, *lines, _END] if lines else []) + others) != now:
        yield Step(
            f"{path}: {', '.join(line.strip() for line in lines) or 'no key'}", writing(path, text)
        )


def choices(
    subnet: str, rails: Sequence[Rail], present: dict[str, Device], root: str = ""
) -> Iterator[Step]:
    ports = [f"{adapter}:{_port(adapter, root)}" for adapter in _adapters(rails, present, root)]
    if not (device := device_in(subnet, present)):
        yield Step(f"no interface has an address in {subnet}", "exit 1")
        return
    # With `=`, NCCL takes the names whole. mlx5_1 would otherwise match mlx5_10 too.
    nccl = {
        "NCCL_SOCKET_IFNAME": f"={device.name}",
        **({"NCCL_IB_HCA": f"={','.join(ports)}"} if ports else {}),
    }
    yield from _marked(root + NCCL_CONF, nccl)
    # On plain Ethernet too, where UCX would otherwise try a container bridge.
    yield from _marked(
        f"{root}{UCX_FOLDER}/ucx.conf", {"UCX_NET_DEVICES": ",".join([*ports, device.name])}
    )


def interfaces(subnet: str, rails: Sequence[Rail]) -> Iterator[Step]:
    return choices(subnet, rails, devices())
