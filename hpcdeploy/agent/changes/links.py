"""Gives live interfaces their address and MTU, with the bonds, bridges and ports below them."""

from __future__ import annotations

import glob
import ipaddress
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpcdeploy.agent.changes.steps import Refused, Step, output, text_of, writing


class Wanted(NamedTuple):
    """A network, as a node group has it."""

    network: str
    subnet: str
    mtu: int | None = None
    interface: str | None = None
    # With `interface`: an address, `BASE+` for BASE + n, or a map from host to address.
    address: str | dict[str, str] = ""
    # For IP over InfiniBand: `datagram` or `connected`.
    mode: str | None = None


class Device(NamedTuple):
    name: str
    # As `bond` or `vlan`. Empty for an adapter.
    kind: str
    infiniband: bool
    mtu: int
    up: bool
    addresses: tuple[str, ...]
    leased: bool
    below: tuple[str, ...] = ()
    mode: str | None = None


class Goal(NamedTuple):
    device: Device
    mtu: int | None
    address: str | None = None
    mode: str | None = None


def devices() -> dict[str, Device]:
    found = {}
    for link in json.loads(output("ip", "-json", "-details", "address", "show")):
        name, addresses = (
            link["ifname"],
            [entry for entry in link.get("addr_info", []) if "local" in entry],
        )
        found[name] = Device(
            name,
            link.get("linkinfo", {}).get("info_kind", ""),
            link.get("link_type") == "infiniband",
            link["mtu"],
            "UP" in link["flags"],
            tuple(f"{entry['local']}/{entry['prefixlen']}" for entry in addresses),
            any(entry.get("dynamic") for entry in addresses),
            tuple(
                path.rpartition("/lower_")[2]
                for path in sorted(glob.glob(f"/sys/class/net/{name}/lower_*"))
            ),
            (text_of(f"/sys/class/net/{name}/mode") or "").strip() or None,
        )
    return found


def device_in(subnet: str, present: dict[str, Device]) -> Device | None:
    network = ipaddress.ip_network(subnet)
    return next(
        (
            d
            for d in present.values()
            if any(ipaddress.ip_interface(a).ip in network for a in d.addresses)
        ),
        None,
    )


def _address(wanted: Wanted, host: str) -> str:
    given = wanted.address[host] if isinstance(wanted.address, dict) else wanted.address
    number = re.findall(r"[0-9]+$", host.partition(".")[0])[0] if given.endswith("+") else 0
    return f"{ipaddress.ip_address(given.rstrip('+')) + int(number)}/{wanted.subnet.rpartition('/')[2]}"


def goals(
    networks: Sequence[Wanted], host: str, present: dict[str, Device]
) -> tuple[list[Goal], list[Step]]:
    """What each device is to have, the lowest first; and a step that fails for each device that is
    missing.
    """
    found: dict[str, Goal] = {}
    missing = []

    def carry(device: Device, mtu: int) -> None:
        for lower in (present[name] for name in device.below if name in present):
            # A bridge's other ports belong to containers and virtual machines.
            if device.kind == "bridge" and lower.kind not in ("", "bond", "vlan"):
                continue
            own = found.get(lower.name, Goal(lower, None))
            if lower.name in declared and declared[lower.name] < mtu:
                raise Refused(
                    f"{device.name} needs MTU {mtu}, and {lower.name} below it is to have less"
                )
            # A bond's ports follow it. Others may carry more for someone else.
            size = (
                mtu
                if device.kind == "bond"
                else declared.get(lower.name) or max(mtu, own.mtu or lower.mtu)
            )
            carry(lower, size)
            found[lower.name] = own._replace(mtu=size)

    matched = []
    for wanted in networks:
        if (
            device := present.get(wanted.interface)
            if wanted.interface
            else device_in(wanted.subnet, present)
        ):
            matched.append((wanted, device))
        else:
            what = (
                f"is named {wanted.interface}"
                if wanted.interface
                else f"has an address in {wanted.subnet}"
            )
            missing.append(Step(f"no interface {what}", "exit 1"))
    declared: dict[str, int] = {}
    for wanted, device in matched:
        if wanted.mtu and declared.setdefault(device.name, wanted.mtu) != wanted.mtu:
            raise Refused(
                f"{device.name} carries two networks, "
                f"with MTU {declared[device.name]} and {wanted.mtu}"
            )
    for wanted, device in matched:
        if wanted.mtu:
            carry(device, wanted.mtu)
        own = found.get(device.name, Goal(device, None))
        address = _address(wanted, host) if wanted.interface else own.address
        found[device.name] = Goal(
            device, wanted.mtu or own.mtu, address, wanted.mode if device.mode else None
        )
    return list(found.values()), missing


def _ip(*words: object) -> str:
    return shlex.join(["ip", *map(str, words)])


def setting_lines(goal: Goal) -> list[str]:
    """They give a device all that it is to have, whatever it has now."""
    name = goal.device.name
    lines = (
        [f"echo {goal.mode} > {shlex.quote(f'/sys/class/net/{name}/mode')}"] if goal.mode else []
    )
    lines += [_ip("link", "set", "dev", name, "mtu", goal.mtu)] if goal.mtu else []
    if goal.address:
        lines += [
            _ip("link", "set", "dev", name, "up"),
            _ip("address", "replace", goal.address, "dev", name),
        ]
    return lines


def live(networks: Sequence[Wanted], folder: str) -> Iterator[Step]:
    present = devices()
    wanted, missing = goals(networks, os.environ["HPCDEPLOY_HOST"], present)
    yield from missing
    yield from live_steps(wanted, present, f"{folder}/addresses.json")


def live_steps(wanted: Sequence[Goal], present: dict[str, Device], record: str) -> Iterator[Step]:
    """`record` lists the addresses that were given here.

    Others, as a service's floating one, stay.
    """
    recorded, kept = (
        text_of(record),
        {goal.device.name: goal.address for goal in wanted if goal.address},
    )
    leaving = {
        name: old for name, old in json.loads(recorded or "{}").items() if kept.get(name) != old
    }
    for name, old in leaving.items():
        # Only for a new one. A network that is no longer declared may still carry this connection.
        if (
            name in present
            and old in present[name].addresses
            and (name in kept or old in kept.values())
        ):
            remove, add = (_ip("address", verb, old, "dev", name) for verb in ("del", "add"))
            yield Step(f"{name}: remove {old}", remove, add, harms_jobs=True)
    gives = False
    for goal in wanted:
        device, name = goal.device, goal.device.name
        if goal.mode and goal.mode != device.mode:
            change, back = (
                setting_lines(Goal(device, None, None, mode))[0]
                for mode in (goal.mode, device.mode)
            )
            yield Step(
                f"{name}: {device.mode} -> {goal.mode} mode", change, back, harms_jobs=device.up
            )
        if goal.mtu and (goal.mtu != device.mtu or goal.mode not in (None, device.mode)):
            change, back = (
                _ip("link", "set", "dev", name, "mtu", size) for size in (goal.mtu, device.mtu)
            )
            yield Step(
                f"{name}: MTU {device.mtu} -> {goal.mtu}", change, back, harms_jobs=device.up
            )
        if goal.address and not (device.up and goal.address in device.addresses):
            others = (
                d.name for d in present.values() if d is not device and goal.address in d.addresses
            )
            if (other := next(others, None)) and leaving.get(other) != goal.address:
                raise Refused(f"{goal.address} is on {other}, and not on {name}")
            lines, gives = "\n".join(setting_lines(Goal(device, None, goal.address))), True
            yield Step(
                f"{name}: up, with {goal.address}",
                lines,
                _ip("address", "del", goal.address, "dev", name),
            )
    if gives:
        yield Step("", writing(record, json.dumps(kept)), writing(record, recorded))
