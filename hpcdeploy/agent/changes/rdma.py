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
    # Without them, those of the interface in the subnet.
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
    adapters: list[str] = []
    for rail in rails:
        device = device_in(rail.subnet, present)
        adapters += rail.adapters or (_adapters_of(device, present, root) if device else ())
    ports = [f"{adapter}:{_port(adapter, root)}" for adapter in dict.fromkeys(adapters)]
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
