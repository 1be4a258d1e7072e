"""A host's RDMA ports, from `ibv_devinfo -v` or `ibstat`, and which of them are its rails."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run

NO_TOOL = 127
LISTING = Run(
    "command -v ib_write_bw || true\n"
    "listed=$(ibv_devinfo -v 2>&1) || true\n"
    'case $listed in *hca_id*) echo "$listed"; exit ;; esac\n'
    "if command -v ibstat; then ibstat || true\n"
    f'elif [ -n "$(ls /sys/class/infiniband 2>/dev/null)" ]; then exit {NO_TOOL}; fi'
)


@dataclass(frozen=True)
class Port:
    adapter: str
    number: int
    # Such as `active`, `init` or `down`.
    state: str
    # `ethernet`, or `infiniband`, which is also what Omni-Path says. EFA says `unspecified`.
    layer: str
    gbits: float | None
    # ibstat tells neither of these.
    mtu: int | None = None
    # The index and the address of each RoCE v2 GID that can be routed.
    gids: tuple[tuple[int, str], ...] = ()
    model: str = ""


def read_ports(text: str) -> list[Port]:
    return _read_devinfo(text) or _read_ibstat(text)


def _blocks(text: str, start: str) -> list[tuple[str, str]]:
    parts = re.split(rf"(?m)^\s*{start}\s*$", text)
    return list(zip(parts[1::2], parts[2::2]))


def _field(body: str, name: str, value: str = r"\S+") -> str:
    match = re.search(rf"(?m)^\s*{name}:\s*({value})", body)
    return match[1] if match else ""


def _read_devinfo(text: str) -> list[Port]:
    ports = []
    for adapter, block in _blocks(text, r"hca_id:\s*(\S+)"):
        for number, body in _blocks(block, r"port:\s*(\d+)"):
            lanes, speed = (
                _field(body, "active_width", r"\d+"),
                _field(body, "active_speed", r"[\d.]+"),
            )
            listed = re.findall(r"GID\[\s*(\d+)\]:\s*([0-9a-f:.]+), RoCE v2", body)
            addresses = [(int(index), ipaddress.IPv6Address(gid)) for index, gid in listed]
            ports.append(
                Port(
                    adapter,
                    int(number),
                    _field(body, "state").removeprefix("PORT_").lower(),
                    _field(body, "link_layer").lower(),
                    int(lanes) * float(speed) if lanes and speed else None,
                    int(_field(body, "active_mtu", r"\d+") or 0) or None,
                    tuple(
                        (i, str(own))
                        for i, gid in addresses
                        if not (own := gid.ipv4_mapped or gid).is_link_local
                    ),
                    _field(block, "vendor_part_id"),
                )
            )
    return ports


def _read_ibstat(text: str) -> list[Port]:
    return [
        Port(
            adapter,
            int(number),
            _field(body, "State").lower(),
            _field(body, "Link layer").replace("IB", "InfiniBand").lower(),
            float(_field(body, "Rate", r"[\d.]+") or 0) or None,
            model=_field(block, "CA type"),
        )
        for adapter, block in _blocks(text, r"CA '(\S+)'")
        for number, body in _blocks(block, r"Port (\d+):")
    ]


def named_rails(ports: Sequence[Port], adapters: Sequence[str]) -> list[Port]:
    """The second port of an adapter counts only when the first is not the one that is cabled."""
    own = [[port for port in ports if port.adapter == name] for name in adapters]
    return [max(found, key=lambda port: port.state == "active") for found in own if found]


def likely_rails(ports: Sequence[Port], gpus: int, usual: int = 0) -> list[Port]:
    """The fastest active ports. Slower ones are for storage, and ones that are down are unused.

    A host is built with one rail for each GPU, or for each two, four or eight. With another number,
    or with fewer than the `usual` of its siblings, the other ports of that model count too.
    """
    active = [port for port in ports if port.state == "active"]
    top = max((port.gbits or 0 for port in active), default=0)
    full = [port for port in active if (port.gbits or 0) == top]
    is_whole = not full or len(full) >= gpus or gpus % len(full) == 0
    if is_whole and len(full) >= usual:
        return full
    kinds = {(port.model, port.layer) for port in full}
    return [port for port in ports if (port.model, port.layer) in kinds]


def rails_up(adapters: Sequence[str], layer: str, gpus: int, output: Output) -> Result | None:
    """The part of `net.rdma` that a node can judge with no sibling."""
    ports = [port for port in read_ports(output.out) if adapters or port.layer == layer]
    if output.code:
        return None
    rails = named_rails(ports, adapters) if adapters else likely_rails(ports, gpus)
    top = max((port.gbits or 0 for port in rails), default=0)
    faults = [
        f"there is no adapter {name}" for name in adapters if name not in {p.adapter for p in rails}
    ]
    for port in rails:
        if port.state != "active":
            faults.append(f"{port.adapter} is {port.state}")
        elif port.gbits and port.gbits < top:
            faults.append(f"{port.adapter} runs at {port.gbits:g} Gb/s, not {top:g}")
    if faults or (not rails and layer == "infiniband"):
        return Result("net.rdma", "fail", (), f"{'; '.join(faults) or 'No RDMA port is active'}.")
    return Result("net.rdma", "pass", (), f"{len(rails)} rails are active.")
