"""The networks that hosts share, with their MTUs and adapters."""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from hpcdeploy import catalog
from hpcdeploy.agent.probe.stock import StockAdapter
from hpcdeploy.base import hostlist
from hpcdeploy.base.hostlist import brief
from hpcdeploy.importers import odd_hosts
from hpcdeploy.importers.site import Network, Site, unused
from hpcdeploy.importers.survey import Evidence
from hpcdeploy.spec.values import IPAddress, IPNetwork

# Bridges for containers and guests, and tunnels.
_PRIVATE = re.compile(
    r"lo$|docker|br-[0-9a-f]{12}|virbr|cni|flannel|cali|podman|lx[cd]br|kube-|tailscale|tun|wg"
)
T = TypeVar("T")


class _Link(NamedTuple):
    address: IPAddress
    subnet: IPNetwork
    interface: str
    mtu: int
    infiniband: bool


def add_networks(site: Site, found: Mapping[str, Evidence]) -> None:
    """The network that ssh came in on is the first."""
    if blind := [name for name, evidence in found.items() if evidence.links is None]:
        site.warn(
            None,
            "unreadable",
            f"`ip` does not list the addresses of {brief(blind)}.",
            "Install iproute2 there.",
        )
    subnets = _subnets(
        {name: list(_links(evidence.links or [])) for name, evidence in found.items()}
    )

    def logins(links: Mapping[str, _Link]) -> int:
        return sum(
            str(link.address) == found[host].stock.reached_at for host, link in links.items()
        )

    shared = {
        subnet: links
        for subnet, links in subnets.items()
        # The same address on several hosts leads to something within each, such as its BMC.
        if len({link.address for link in links.values()}) == len(links)
        and (len(links) > 1 or len(found) == 1)
    }
    fabrics = sum(any(link.infiniband for link in links.values()) for links in shared.values())
    for subnet, links in sorted(
        shared.items(), key=lambda item: (-logins(item[1]), item[0].version, item[0])
    ):
        adapters = {
            host: _adapters(found[host], link, fabrics == 1) for host, link in links.items()
        }
        kind = _kind(links, adapters)
        name = unused(kind if site.networks or kind != "ethernet" else "cluster", site.networks)
        keys = {
            "kind": None if kind == "ethernet" else kind,
            "mtu": _mtu(site, name, kind, subnet, links),
        }
        site.networks[name] = Network(subnet, keys | _hardware(site, name, found, links, adapters))
        for host, link in links.items():
            site.nodes[host].addresses[name] = link.address
        _look_for_absentees(site, name, found, links)
    if not fabrics and (
        hosts := [name for name, evidence in found.items() if _infiniband(evidence)]
    ):
        why = "a network needs a subnet, and the fabric has no IP addresses"
        site.drop(
            None,
            f"The InfiniBand of {brief(hosts)}",
            why,
            "Give it addresses, and add it to `networks`.",
        )


def _links(interfaces: list[dict[str, Any]]) -> Iterator[_Link]:
    for interface in interfaces:
        for entry in (
            interface.get("addr_info", []) if not _PRIVATE.match(interface["ifname"]) else ()
        ):
            if entry.get("scope") != "global" or entry.get("secondary") or entry.get("temporary"):
                continue
            own = ipaddress.ip_interface(f"{entry['local']}/{entry['prefixlen']}")
            ends = (
                (own.network.network_address, own.network.broadcast_address)
                if own.network.num_addresses > 2
                else ()
            )
            if own.network.num_addresses > 1 and own.ip not in ends and not own.ip.is_link_local:
                infiniband = interface.get("link_type") == "infiniband"
                yield _Link(own.ip, own.network, interface["ifname"], interface["mtu"], infiniband)


def _subnets(links: Mapping[str, list[_Link]]) -> dict[IPNetwork, dict[str, _Link]]:
    """Each host's first link in each subnet. Subnets that overlap are one, the widest."""
    widest: dict[IPNetwork, IPNetwork] = {}
    last = None
    for subnet in sorted(
        {link.subnet for own in links.values() for link in own}, key=lambda s: (s.version, s)
    ):
        widest[subnet] = last = (
            last if last and last.version == subnet.version and last.overlaps(subnet) else subnet
        )
    subnets: dict[IPNetwork, dict[str, _Link]] = {}
    for host, own in links.items():
        for link in own:
            subnets.setdefault(widest[link.subnet], {}).setdefault(host, link)
    return subnets


def _infiniband(evidence: Evidence) -> list[StockAdapter]:
    return [
        adapter
        for adapter in evidence.stock.adapters
        if adapter.active and adapter.link_layer == "InfiniBand"
    ]


def _adapters(evidence: Evidence, link: _Link, only_fabric: bool) -> list[StockAdapter]:
    if link.infiniband and only_fabric:
        # Often only one rail has an address.
        return _infiniband(evidence)
    parent = link.interface.partition(".")[0]
    return [
        adapter
        for adapter in evidence.stock.adapters
        if adapter.active and parent in adapter.interfaces
    ]


def _commonest(values: Iterable[T]) -> T:
    """Of equally common ones, the largest."""
    return max((count, value) for value, count in Counter(values).items())[1]


def _kind(links: Mapping[str, _Link], adapters: Mapping[str, list[StockAdapter]]) -> str:
    if _commonest(link.infiniband for link in links.values()):
        return (
            "omnipath"
            if any(a.name.startswith("hfi") for own in adapters.values() for a in own)
            else "infiniband"
        )
    return "roce" if _commonest(bool(own) for own in adapters.values()) else "ethernet"


def _mtu(
    site: Site, name: str, kind: str, subnet: IPNetwork, links: Mapping[str, _Link]
) -> int | None:
    usual = _commonest(link.mtu for link in links.values())
    prefix = _commonest(link.subnet.prefixlen for link in links.values())
    for mtu in sorted({link.mtu for link in links.values()} - {usual}):
        hosts = [host for host, link in links.items() if link.mtu == mtu]
        message = f"has MTU {mtu} on {name} ({subnet}), and the other hosts have {usual}"
        odd_hosts.point_out(
            site,
            hosts,
            message,
            f"The file says {usual}. Set that, or manage `network`.",
            remark=False,
        )
    if hosts := [host for host, link in links.items() if link.subnet.prefixlen != prefix]:
        message = f"has another netmask on {name} ({subnet}) than the /{prefix} of the other hosts"
        odd_hosts.point_out(site, hosts, message, "Correct it, and check `subnet`.", remark=False)
    limits, smallest = catalog.link(kind), 1280 if subnet.version == 6 else 576
    if smallest <= usual <= (limits.datagram or limits.largest) or usual == limits.largest:
        return usual
    site.drop(
        None, f"The MTU of {name}", f"{usual} does not suit {kind}", "Check it, and add `mtu`."
    )
    return None


def _hardware(
    site: Site,
    name: str,
    found: Mapping[str, Evidence],
    links: Mapping[str, _Link],
    adapters: Mapping[str, list[StockAdapter]],
) -> dict[str, str | None]:
    """Adapters and speed, where every kind of host has the same: the checks hold all hosts to what
    is declared.
    """
    megabits = {
        host: round(
            min(
                (a.gigabits * 1000 for a in own),
                default=found[host].stock.speeds.get(links[host].interface, 0),
            )
        )
        for host, own in adapters.items()
    }
    usual_names, usual_speeds = set[tuple[str, ...]](), set[int]()
    for group in odd_hosts.peers(site.nodes[host] for host in links):
        for hosts, own, usual in odd_hosts.outliers(
            {node.name: len(adapters[node.name]) for node in group}
        ):
            message = f"has {own} active adapters on {name}, and its peers have {usual}"
            odd_hosts.point_out(
                site, hosts, message, "Look at `ibstat`, and at the cables.", remark=False
            )
        for hosts, own, usual in odd_hosts.outliers(
            {n.name: megabits[n.name] for n in group if megabits[n.name]}
        ):
            message = (
                f"has a link of {own / 1000:g} Gb/s on {name}, and its peers have {usual / 1000:g}"
            )
            odd_hosts.point_out(
                site, hosts, message, "Look at the cable and the switch port.", remark=False
            )
        usual_names.add(
            _commonest(
                (len(adapters[n.name]), tuple(a.name for a in adapters[n.name])) for n in group
            )[1]
        )
        usual_speeds.add(_commonest(megabits[node.name] for node in group))
    names = usual_names.pop() if len(usual_names) == 1 else ()
    speed = usual_speeds.pop() if len(usual_speeds) == 1 else 0
    listed = ",".join(hostlist.compact(filter(hostlist.is_name, names)))
    return {"adapters": listed or None, "speed": f"{speed / 1000:g}Gb/s" if speed else None}


def _look_for_absentees(
    site: Site, name: str, found: Mapping[str, Evidence], links: Mapping[str, _Link]
) -> None:
    for group in odd_hosts.peers(
        site.nodes[host] for host, evidence in found.items() if evidence.links is not None
    ):
        for hosts, _, _ in odd_hosts.outliers(
            {node.name: int(node.name in links) for node in group}
        ):
            message = f"has no address on {name}, and its peers have"
            odd_hosts.point_out(
                site, hosts, message, "Bring the link up, and add its address.", remark=False
            )
