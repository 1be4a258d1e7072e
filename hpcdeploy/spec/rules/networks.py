"""Rules for networks and addresses."""

import graphlib
from collections import defaultdict

from hpcdeploy import catalog
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.suggest import suggest
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import SELECTORS, Finding, Findings, rule
from hpcdeploy.spec.values import IPAddress, IPNetwork, Numbered


@rule("networks.*.subnet")
def networks_are_declared(cluster: Cluster) -> Findings:
    spec = cluster.spec
    used: dict[KeyPath, str | None] = {("ssh", "network"): spec.ssh.network}
    for name, group in spec.nodes.items():
        used["nodes", name, "ssh", "network"] = group.ssh.network if group.ssh else None
        used |= {("nodes", name, "addresses", network): network for network in group.addresses}
    for path, network in used.items():
        if network and network not in spec.networks:
            remedy = suggest(network, spec.networks, "Declare it under `networks`.")
            yield Finding(path, "unknown-reference", f"No network is named {network!r}.", remedy)


@rule("ssh", "nodes.*.ssh", "connection")
def the_ssh_network_is_known(cluster: Cluster) -> Findings:
    if len(cluster.spec.networks) > 1 and any(
        g.spec.addresses and not g.ssh_network for g in cluster.groups.values()
    ):
        remedy = f"Set `ssh.network` to one of {', '.join(cluster.spec.networks)}."
        yield Finding(
            ("networks",),
            "missing",
            "There are several networks, and none is the one for SSH.",
            remedy,
        )


@rule("nodes.*.addresses")
def networks_have_hosts(cluster: Cluster) -> Findings:
    used = {network for group in cluster.spec.nodes.values() for network in group.addresses}
    for name in cluster.spec.networks.keys() - used:
        message = "No host has an address here, so nothing is set or checked on it."
        yield Finding(
            ("networks", name), "unused", message, "Add it to a group's `addresses`.", "warning"
        )


@rule()
def subnets_are_apart(cluster: Cluster) -> Findings:
    networks = sorted(
        cluster.spec.networks.items(), key=lambda item: (item[1].subnet.version, item[1].subnet)
    )
    for (name, network), (other, earlier) in zip(networks[1:], networks, strict=False):
        if network.subnet.overlaps(earlier.subnet):
            message = f"{network.subnet} overlaps {earlier.subnet} of networks.{other}."
            yield Finding(
                ("networks", name, "subnet"),
                "conflict",
                message,
                "Give each network its own subnet.",
            )


@rule("networks.*.kind")
def links_carry_their_mtu(cluster: Cluster) -> Findings:
    for name, network in cluster.spec.networks.items():
        path, link, mtu = ("networks", name, "mtu"), catalog.link(network.kind), network.mtu
        if mtu is None:
            continue
        if mtu > link.largest:
            message = (
                f"An MTU of {mtu} is more than {network.kind} carries ({link.largest} at most)."
            )
            yield Finding(path, "mtu", message, f"Use {link.datagram or 9000}.")
        elif link.datagram and link.datagram < mtu < link.largest:
            message = (
                f"IP over {network.kind} carries {link.datagram} bytes at most in datagram "
                f"mode, not {mtu}."
            )
            yield Finding(
                path, "mtu", message, f"Use {link.datagram}, or {link.largest} for connected mode."
            )
        elif link.datagram and mtu == link.largest:
            message = (
                f"An MTU of {mtu} needs connected mode, which ConnectX-4 and later lack by default."
            )
            yield Finding(
                path, "mtu", message, f"Use {link.datagram} unless the adapters have it.", "warning"
            )
        elif network.subnet.version == 6 and mtu < 1280:
            yield Finding(
                path, "mtu", f"IPv6 does not work with an MTU of {mtu}.", "Use 1280 or more."
            )


@rule("networks.*.kind")
def fabric_keys_are_on_fabrics(cluster: Cluster) -> Findings:
    for name, network in cluster.spec.networks.items():
        if network.adapters and network.kind == "ethernet":
            message = "Plain Ethernet has no RDMA adapters."
            yield Finding(
                ("networks", name, "adapters"),
                "conflict",
                message,
                "Set `kind: roce`, or remove them.",
            )
        if network.subnet_manager and network.kind in ("ethernet", "roce"):
            message = f"A network of kind {network.kind} has no subnet manager."
            yield Finding(
                ("networks", name, "subnet_manager"),
                "conflict",
                message,
                "Remove it, or correct `kind`.",
            )


@rule("networks", "nodes.*.addresses")
def an_interface_is_on_one_network(cluster: Cluster) -> Findings:
    networks = cluster.spec.networks
    for name, group in cluster.spec.nodes.items():
        first: dict[str, str] = {}
        for network in (
            network
            for network in group.addresses
            if network in networks and networks[network].interface
        ):
            if (other := first.setdefault(networks[network].interface or "", network)) != network:
                message = f"nodes.{name} has {networks[network].interface} on networks.{other} too."
                yield Finding(
                    ("networks", network, "interface"),
                    "conflict",
                    message,
                    "Name it on one of them only.",
                )


@rule("switches", "scheduler.kind", *SELECTORS)
def switches_form_a_tree(cluster: Cluster) -> Findings:
    switches = cluster.spec.switches
    if switches and not (cluster.queue and cluster.queue.places_by_switches):
        yield Finding(
            ("switches",),
            "conflict",
            "Only Slurm places jobs by their switches.",
            "Remove `switches`.",
        )
    for name, switch in switches.items():
        if bool(switch.nodes) == bool(switch.switches):
            message = "A switch has either `nodes` or `switches` below it."
            yield Finding(
                ("switches", name), "conflict", message, "Give one. Declare a mixed one as two."
            )
        for other in (other for other in switch.switches if other not in switches):
            message = f"No switch is named {other!r}."
            yield Finding(
                ("switches", name, "switches"),
                "unknown-reference",
                message,
                suggest(other, switches),
            )
    try:
        graphlib.TopologicalSorter(
            {name: switch.switches for name, switch in switches.items()}
        ).prepare()
    except graphlib.CycleError as error:
        loop = error.args[1]
        yield Finding(
            ("switches", loop[0]),
            "conflict",
            f"{' is below '.join(loop)}.",
            "List only those further down.",
        )


@rule()
def every_host_gets_its_address(cluster: Cluster) -> Findings:
    for name, group in cluster.groups.items():
        for network, given in group.spec.addresses.items():
            path, hosts = ("nodes", name, "addresses", network), group.spec.hosts
            if isinstance(given, dict):
                if strangers := sorted(set(given) - set(hosts)):
                    message = f"nodes.{name} has no host {strangers[0]!r}."
                    yield Finding(path, "unknown-reference", message, suggest(strangers[0], hosts))
            elif isinstance(given, Numbered):
                members = (
                    host for host in map(cluster.hosts.__getitem__, hosts) if host.group is group
                )
                if unnumbered := [host.name for host in members if network not in host.addresses]:
                    message = (
                        "`+ n` needs the number that ends a host's name, "
                        f"and {fold(unnumbered)} has none."
                    )
                    yield Finding(path, "address", message, "Give a map from host to address.")


@rule()
def addresses_are_unique_and_inside_their_subnet(cluster: Cluster) -> Findings:
    owners: dict[IPAddress, str] = {}
    outside, taken = defaultdict(list), defaultdict(list)
    for host in cluster.hosts.values():
        for name, address in host.addresses.items():
            if not (network := cluster.spec.networks.get(name)):
                continue
            if not _is_host_address(address, network.subnet):
                outside[host.group.name, name].append((host.name, address))
            elif owners.setdefault(address, host.name) != host.name:
                taken[host.group.name, name].append((host.name, address))
    for (group, name), cases in outside.items():
        subnet = cluster.spec.networks[name].subnet
        message = (
            f"{cases[0][0]} would get {cases[0][1]}, "
            f"which is not a host address in {subnet}{_more(len(cases))}."
        )
        yield Finding(
            ("nodes", group, "addresses", name),
            "address",
            message,
            "Change the address or the subnet.",
        )
    for (group, name), cases in taken.items():
        message = (
            f"{cases[0][0]} and {owners[cases[0][1]]} would both get "
            f"{cases[0][1]}{_more(len(cases))}."
        )
        remedy = "Give each host its own, with `BASE + n` or a map from host to address."
        yield Finding(("nodes", group, "addresses", name), "duplicate-address", message, remedy)


def _is_host_address(address: IPAddress, subnet: IPNetwork) -> bool:
    reserved = (subnet.network_address, subnet.broadcast_address) if subnet.version == 4 else ()
    return address in subnet and (address not in reserved or subnet.num_addresses <= 2)


def _more(cases: int) -> str:
    return f" (and {cases - 1} more like it)" if cases > 1 else ""
