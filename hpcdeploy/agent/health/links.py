"""A host's network interfaces."""

from __future__ import annotations

import ipaddress
import json
from dataclasses import dataclass

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run

LINKS = Run("ip -json address show")


@dataclass(frozen=True)
class Link:
    name: str
    mtu: int
    up: bool
    addresses: tuple[str, ...]


def read_links(output: Output) -> list[Link]:
    return [
        Link(
            link["ifname"],
            link["mtu"],
            {"UP", "LOWER_UP"} <= set(link["flags"]),
            tuple(entry["local"] for entry in link.get("addr_info", []) if "local" in entry),
        )
        for link in ([] if output.code else json.loads(output.out))
    ]


def link_with(output: Output, address: str) -> Link | None:
    """The interface that has the address; or, given a subnet, any address in it."""
    subnet = ipaddress.ip_network(address)
    return next(
        (
            x
            for x in read_links(output)
            if any(ipaddress.ip_address(own) in subnet for own in x.addresses)
        ),
        None,
    )


def link_mtu(network: str, address: str, mtu: int | None, output: Output) -> Result:
    if output.code:
        return Result(
            "net.mtu.link",
            "skip",
            (),
            f"`ip address` fails: {output.gist()}.",
            remedy="Install iproute2.",
        )
    if not (link := link_with(output, address)):
        message = f"No interface has the address {address} of {network}."
        return Result(
            "net.mtu.link", "fail", (), message, remedy="Bring the link up, or correct `addresses`."
        )
    if not link.up:
        message = f"{link.name} on {network} is down."
        return Result(
            "net.mtu.link", "fail", (), message, remedy="Check its cable and its switch port."
        )
    message = f"{link.name} on {network} has MTU {link.mtu}"
    if mtu in (None, link.mtu):
        return Result("net.mtu.link", "pass", (), f"{message}.", link.mtu, mtu, "bytes")
    remedy = "Set it, or declare `mtu` and run `apply` with `network` managed."
    return Result(
        "net.mtu.link", "fail", (), f"{message}, not {mtu}.", link.mtu, mtu, "bytes", remedy
    )
