"""The lab's networks: a bridge on the switch for each, and a port for each host."""

import hashlib
import ipaddress
import uuid
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.base.problems import BadInput
from hpcdeploy.lab.power import SWITCH
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.values import IPAddress, IPNetwork

PORT_FILTER = Path("/run/bpf/port")
# For hosts that the file gives no address to log in at.
_SPARE_SUBNETS = ("10.77.0.0/16", "172.29.0.0/16", "198.18.0.0/16")


@dataclass(frozen=True)
class Bridge:
    name: str
    subnet: IPNetwork
    mtu: int
    own_address: IPAddress


@dataclass(frozen=True)
class Cable:
    bridge: Bridge
    port: str
    interface: str
    address: IPAddress
    network: str
    # Whether the host starts with its address. It does not where giving that is for `apply`.
    preset: bool

    @property
    def mac(self) -> str:
        return mac_of(self.port)

    @property
    def plug(self) -> str:
        """The script that makes the port one of its bridge's."""
        return (
            f"ip link set dev {self.port} mtu {self.bridge.mtu} master {self.bridge.name} up\n"
            f"[ ! -e {PORT_FILTER} ] || {{ tc qdisc add dev {self.port} clsact; "
            "for way in ingress egress; do\n"
            f"  tc filter add dev {self.port} $way bpf direct-action object-pinned "
            f"{PORT_FILTER}; done; }}"
        )


class Wiring:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        if SWITCH in cluster.hosts:
            path = ("nodes", cluster.hosts[SWITCH].group.name, "hosts")
            raise BadInput(
                cluster.document.problem(
                    path, "name-clash", "The lab has its own `switch`.", "Rename the host."
                )
            )
        used = {address for host in cluster.hosts.values() for address in host.addresses.values()}
        self.bridges = {}
        for name, network in sorted(cluster.spec.networks.items()):
            subnet = network.subnet
            free = (
                subnet[-offset]
                for offset in range(2, subnet.num_addresses)
                if subnet[-offset] not in used
            )
            if not (own := next(free, None)):
                message = "The lab's switch needs one free address here."
                raise BadInput(
                    cluster.document.problem(
                        ("networks", name, "subnet"), "address", message, "Widen it."
                    )
                )
            self.bridges[name] = Bridge(_device(f"br-{name}"), subnet, network.mtu or 1500, own)
        self.unaddressed: dict[str, IPAddress] = {}
        if names := [name for name, host in cluster.hosts.items() if not host.ssh_address]:
            spare = map(ipaddress.ip_network, _SPARE_SUBNETS)
            subnet = next(
                s for s in spare if not any(s.overlaps(b.subnet) for b in self.bridges.values())
            )
            self.bridges[""] = Bridge("br-lab", subnet, 1500, subnet[-2])
            for name in names:
                # From the name, so that adding a host to a running lab renumbers no other.
                offset = int(hashlib.sha256(name.encode()).hexdigest(), 16) % 60000 + 1
                while subnet[offset] in used:
                    offset += 1
                used.add(self.unaddressed.setdefault(name, subnet[offset]))

    def links(self, host: Host) -> list[Cable]:
        """The first carries SSH, and its port is named after the host."""
        first = (host.group.ssh_network or "") if host.ssh_address else ""
        links = []
        for index, (name, address) in enumerate(
            ({first: self.ssh_address(host)} | host.addresses).items()
        ):
            declared = self._cluster.spec.networks[name].interface if name else None
            port = _device(f"{host.name}-{name}" if index else host.name)
            preset = not (index and declared and host.manages("network"))
            links.append(
                Cable(self.bridges[name], port, declared or f"eth{index}", address, name, preset)
            )
        return links

    def ssh_address(self, host: Host) -> IPAddress:
        return host.ssh_address or self.unaddressed[host.name]


def mac_of(device: str) -> str:
    """The same at each boot. Neighbours would send to an old one for most of a minute."""
    return "52:" + hashlib.sha256(device.encode()).digest()[:5].hex(":")


def machine_uuid(lab: Path, host: str) -> uuid.UUID:
    """What the host's firmware and its BMC both give."""
    return uuid.uuid5(uuid.NAMESPACE_DNS, f"{host}.{lab.name}")


def _device(name: str) -> str:
    """Linux allows 15 characters."""
    return (
        name if len(name) <= 15 else f"{name[:9]}-{hashlib.sha256(name.encode()).hexdigest()[:5]}"
    )
