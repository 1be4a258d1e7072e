"""Reads `ibv_devinfo -v`, `ibstat` and `ib_write_bw`."""

import ipaddress
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Port:
    adapter: str
    number: int
    # Such as `active`, `init` or `down`.
    state: str
    # `ethernet`, or `infiniband`, which is also what Omni-Path says.
    layer: str
    gbits: float | None
    # ibstat tells neither of these.
    mtu: int | None = None
    # The index and the address of each RoCE v2 GID that can be routed.
    gids: tuple[tuple[int, str], ...] = ()


def read_ports(text: str) -> list[Port]:
    return _read_devinfo(text) or _read_ibstat(text)


def _blocks(text: str, start: str) -> list[tuple[str, str]]:
    parts = re.split(rf"(?m)^\s*{start}\s*$", text)
    return list(zip(parts[1::2], parts[2::2], strict=True))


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
                )
            )
    return ports


def _read_ibstat(text: str) -> list[Port]:
    return [
        Port(
            adapter,
            int(number),
            _field(body, "State").lower(),
            _field(body, "Link layer").lower(),
            float(_field(body, "Rate", r"[\d.]+") or 0) or None,
        )
        for adapter, block in _blocks(text, r"CA '(\S+)'")
        for number, body in _blocks(block, r"Port (\d+):")
    ]


def read_write_bandwidth(text: str) -> list[tuple[int, float]]:
    """Each row's message size and average in GB/s. perftest's MB is 2**20 bytes."""
    scale = 1 / 8 if "BW average[Gb/sec]" in text else 2**20 / 1e9
    rows = re.findall(r"(?m)^\s*(\d+)\s+\d+\s+[\d.]+\s+([\d.]+)\s+[\d.]+\s*$", text)
    return [(int(size), float(average) * scale) for size, average in rows]
