"""A host's RDMA ports, from `ibv_devinfo -v` or `ibstat`, and which of them are its rails."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health.compare import Meaning
from hpcdeploy.agent.health.expected import ExpectedFabric
from hpcdeploy.agent.health.node_check import Subject
from hpcdeploy.agent.health.traits import Harm
from hpcdeploy.agent.probe.command import Run

NO_TOOL = 127
# HGX B200 and B300 have four InfiniBand functions that lead only to their own NVSwitches. VPD is
# slow to read, so all are read at once.
LISTING = Run(
    "for vpd in /sys/class/infiniband/*/device/vpd; do\n"
    '  timeout 10 grep -qsa SW_MNG "$vpd" && echo "to-nvswitch $vpd" &\n'
    "done; wait\n"
    "grep -sH . /sys/class/infiniband/*/device/current_link_* || true\n"
    "command -v ib_write_bw || true\n"
    "listed=$(ibv_devinfo -v 2>&1) || true\n"
    'case $listed in *hca_id*) echo "$listed"; exit ;; esac\n'
    "if command -v ibstat; then ibstat || true\n"
    f'elif [ -n "$(ls /sys/class/infiniband 2>/dev/null)" ]; then exit {NO_TOOL}; fi'
)
# What alike adapters agree in.
MEANINGS = {
    "current_link_speed": Meaning("the PCIe speed", Harm.SLOWS_JOBS, is_limit=True),
    "current_link_width": Meaning("the PCIe width", Harm.SLOWS_JOBS, is_limit=True),
    "firmware": Meaning("the firmware"),
}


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
    # Of its adapter: those of `MEANINGS` that are known.
    fields: tuple[tuple[str, str], ...] = ()


def read_ports(text: str) -> list[Port]:
    """Without those that lead to the host's own NVSwitches."""
    inward = re.findall(r"(?m)^to-nvswitch \S*/([^/]+)/device/vpd$", text)
    ports = _read_devinfo(text) or _read_ibstat(text)
    return [port for port in ports if port.adapter not in inward]


def ports_of(node: Subject) -> list[Port]:
    output = node.output("net.rdma")
    return [] if output.code else read_ports(output.out)


def _blocks(text: str, start: str) -> list[tuple[str, str]]:
    parts = re.split(rf"(?m)^\s*{start}\s*$", text)
    return list(zip(parts[1::2], parts[2::2]))


def _field(body: str, name: str, value: str = r"\S+") -> str:
    match = re.search(rf"(?m)^\s*{name}:\s*({value})", body)
    return match[1] if match else ""


def _of_adapter(text: str, adapter: str, firmware: str) -> tuple[tuple[str, str], ...]:
    link = rf"(?m)^/\S*/{re.escape(adapter)}/device/(current_link_\w+):([1-9].*)$"
    return (*re.findall(link, text), *([("firmware", firmware)] if firmware else []))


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
                    _of_adapter(text, adapter, _field(block, "fw_ver")),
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
            fields=_of_adapter(text, adapter, _field(block, "Firmware version")),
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
    kinds = {(port.model, port.layer) for port in full}
    alike = [port for port in ports if (port.model, port.layer) in kinds]
    dead = [port for port in alike if port.state != "active"]
    # A slow minority, such as the NVSwitches' ports, cannot stand in for dead rails. A port that
    # is down does not tell its rate.
    has_faster_dead = any((port.gbits or 0) > top for port in dead)
    if len(dead) > len(full) and (has_faster_dead or (top <= 100 and len(dead) >= max(gpus, 8))):
        return dead
    # One that has a link and awaits the subnet manager is cabled, and so is meant to be used.
    waiting = [p for p in dead if p.state.startswith("init") and (p.gbits or 0) >= top]
    is_whole = not full or len(full) >= gpus or gpus % len(full) == 0
    return full + waiting if is_whole and len(full) >= usual else alike


def rails(fabric: ExpectedFabric, gpus: int, ports: Sequence[Port], usual: int = 0) -> list[Port]:
    """The ports that belong to a fabric. `usual` is how many the host's siblings have."""
    if fabric.adapters:
        return named_rails(ports, fabric.adapters)
    others = [port for port in ports if port.layer != "infiniband"]
    if fabric.kind == "roce" and fabric.subnet:
        subnet = ipaddress.ip_network(fabric.subnet)
        holding = [p for p in ports if any(ipaddress.ip_address(a) in subnet for _, a in p.gids)]
        every = likely_rails(others, gpus, usual)
        # With a network for each rail, or on a card apart from the rails, the address tells.
        is_alone = fabric.is_the_only_one and set(holding) <= set(every)
        return every if not holding or (gpus and is_alone) else holding
    native = likely_rails([port for port in ports if port.layer == "infiniband"], gpus, usual)
    if fabric.kind or native:
        return native
    # Most server cards speak RDMA. Only several fast ones make a fabric that nobody declared.
    found = likely_rails(others, gpus, usual)
    is_fabric = len(found) >= max(2, gpus // 2) and max(port.gbits or 0 for port in found) >= 100
    return found if is_fabric else []
