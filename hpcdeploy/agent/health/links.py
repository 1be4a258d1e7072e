"""A host's network interfaces."""

from __future__ import annotations

import ipaddress
import json
from dataclasses import dataclass

from hpcdeploy.agent.probe.command import Output, Run

LINKS = Run("ip -json address show")


@dataclass(frozen=True)
class Link:
    name: str
    mtu: int
    up: bool
    addresses: tuple[str, ...]

    def is_in(self, subnet: str) -> bool:
        network = ipaddress.ip_network(subnet)
        return any(ipaddress.ip_address(own) in network for own in self.addresses)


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
    inside = [link for link in read_links(output) if link.is_in(address)]
    return max(inside, key=lambda link: link.up, default=None)
