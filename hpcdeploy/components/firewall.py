"""A firewall that is on lets the cluster's own hosts through, and Prometheus to the exporters."""

import ipaddress
from collections.abc import Iterator

from hpcdeploy.agent.changes.firewall import openings
from hpcdeploy.components.component import Site, component, shared_by_hosts
from hpcdeploy.components.monitoring import exporters_of
from hpcdeploy.components.program import program
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import Command, Resource


@component("base")
def firewall(site: Site, host: Host) -> Iterator[Resource]:
    yield _firewall(site, tuple(exporters_of(site.cluster, host).values()), "add")


@component("base", "cleanup")
def old_openings(site: Site, host: Host) -> Iterator[Resource]:
    """They close last, once a node that leaves has ended its jobs."""
    yield _firewall(site, tuple(exporters_of(site.cluster, host).values()), "remove")


def _sources(hosts: list[Host]) -> list[str]:
    """Exactly these hosts, in few blocks of addresses.

    A host without an address stands by its name.
    """
    addresses = [
        address for host in hosts for address in host.addresses.values() if not address.is_loopback
    ]
    four = ipaddress.collapse_addresses(
        ipaddress.IPv4Network(a) for a in addresses if a.version == 4
    )
    six = ipaddress.collapse_addresses(
        ipaddress.IPv6Network(a) for a in addresses if a.version == 6
    )
    blocks = [
        *(str(block).removesuffix("/32") for block in four),
        *(str(b).removesuffix("/128") for b in six),
    ]
    return [*blocks, *(host.name for host in hosts if not host.ssh_address)]


@shared_by_hosts
def _firewall(site: Site, ports: tuple[int, ...], verb: str) -> Command:
    cluster = site.cluster
    scrapers = cluster.spec.monitoring.scrapers if cluster.spec.monitoring else ()
    declared = [
        (source, 0) for source in _sources(list(cluster.hosts.values())) if len(cluster.hosts) > 1
    ]
    declared += [(str(scraper), port) for scraper in scrapers for port in ports]
    remedy = "Check that no zone of firewalld has one of these addresses as its source already."
    name = "firewall" if verb == "add" else "no other openings in the firewall"
    return program(
        openings, verb, declared, f"{state_folder(cluster)}/firewall.json", name=name, remedy=remedy
    )
