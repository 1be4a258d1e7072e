"""Turns each host's SSH target into keys that many hosts can share."""

import contextlib
import ipaddress
from collections import Counter, defaultdict

from hpcdeploy.importers.site import Network, Node, Site, unused
from hpcdeploy.spec.values import IPAddress


def address_of(text: str | None) -> IPAddress | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(text if text and "%" not in text else "")
    return None


def short_name(name: str) -> str:
    """What the spellings of one host have in common. An address stays whole."""
    return name.lower() if address_of(name) else name.partition(".")[0].lower()


def guess_networks(site: Site) -> None:
    """Where the source gives addresses and no subnets, put near addresses into the smallest subnet
    from /24 up.
    """
    targets = {
        n.name: a for n in site.nodes.values() if n.target != n.name and (a := address_of(n.target))
    }
    uses = Counter(targets.values())
    blocks: dict[tuple[int, int], dict[str, IPAddress]] = defaultdict(dict)
    for name, address in targets.items():
        # A shared or loopback address is a tunnel or a gateway. The ends of a block are in no
        # subnet of it.
        if (
            uses[address] == 1
            and not address.is_loopback
            and int(address) & 0xFFFF not in (0, 0xFFFF)
        ):
            blocks[address.version, int(address) >> (16 if address.version == 4 else 64)][name] = (
                address
            )
    for _, members in sorted(blocks.items()):
        numbers = sorted(map(int, members.values()))
        first = next(iter(members.values()))
        bits = (
            max(8, ((numbers[0] - 1) ^ (numbers[-1] + 1)).bit_length())
            if first.version == 4
            else 64
        )
        subnet = ipaddress.ip_network((first, first.max_prefixlen - bits), strict=False)
        network = unused("cluster", site.networks)
        site.networks[network] = Network(subnet, guessed=True)
        site.guesses.append(f"The subnet {subnet}, as the smallest that holds its hosts.")
        for name, address in members.items():
            site.nodes[name].addresses[network] = address


def ssh_keys(site: Site, node: Node, usual_network: str | None) -> dict[str, str | int]:
    """With them, ssh connects to the node's target, so the admin's SSH configuration and known
    hosts still apply.
    """
    target, keys = node.target or node.name, dict(node.ssh)
    address = address_of(node.target)
    network = next((name for name, own in node.addresses.items() if own == address), None)
    if not network and (target != node.name or node.addresses):
        keys["host"] = (
            target if address and target != node.name else target.replace(node.name, "{name}", 1)
        )
        if address and target.startswith(":"):
            keys["host"] = address.exploded
    if len(site.networks) > 1 and node.addresses:
        keys["network"] = network or (
            usual_network if usual_network in node.addresses else min(node.addresses)
        )
    return keys
