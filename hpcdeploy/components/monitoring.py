"""Prometheus exporters, and on the controller the list of them."""

import hashlib
import json
from collections.abc import Iterator

from hpcdeploy.components.component import (
    Site,
    component,
    named_packages,
    packages,
    shared_by_hosts,
    template,
)
from hpcdeploy.components.nvidia import NO_GPU
from hpcdeploy.spec.cluster import Cluster, Group, Host
from hpcdeploy.state.resources import File, Folder, Resource, Service

TARGETS = "/etc/hpcdeploy/prometheus-targets.json"
_ADDRESS_SCRIPT = "/usr/local/sbin/hpcdeploy-exporter-address"


def exporters_of(cluster: Cluster, host: Host) -> dict[str, int]:
    """Each one's port, by the name of its job in Prometheus."""
    if not (wanted := cluster.spec.monitoring) or not host.manages("base"):
        return {}
    gpus = wanted.dcgm_exporter and host.group.spec.gpus and host.manages("nvidia")
    return ({"node": 9100} if wanted.node_exporter else {}) | ({"dcgm": 9400} if gpus else {})


def _network(host: Host) -> str | None:
    """The one on which its exporters listen."""
    return host.group.ssh_network if host.ssh_address else next(iter(host.addresses), None)


def targets(cluster: Cluster) -> bytes:
    """In the form of Prometheus's `file_sd_configs`."""
    entries = []
    for host in cluster.hosts.values():
        address = host.addresses.get(_network(host) or "", host.name)
        for job, port in exporters_of(cluster, host).items():
            labels = {
                "job": job,
                "cluster": cluster.name,
                "group": host.group.name,
                "instance": host.name,
            }
            entries.append(
                {
                    "targets": [
                        f"[{address}]:{port}" if ":" in str(address) else f"{address}:{port}"
                    ],
                    "labels": labels,
                }
            )
    return ("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n").encode()


@shared_by_hosts
def _address_script(site: Site, network: str | None) -> File:
    """A host with no address in the file serves the declared scrapers, or else only itself."""
    spec = site.cluster.spec
    assert spec.monitoring
    subnet = spec.networks[network].subnet if network else None
    content = template("exporter-address.sh", subnet=subnet, scrapers=spec.monitoring.scrapers)
    return File(name=_ADDRESS_SCRIPT, content=content.encode(), mode=0o755)


def _exporter(site: Site, host: Host, job: str, port: int) -> Iterator[Resource]:
    assert site.cluster.spec.monitoring
    network = _network(host)
    unit = "prometheus-node-exporter" if job == "node" else "nvidia-dcgm-exporter"
    folder = f"/etc/systemd/system/{unit}.service.d"
    wanted = site.cluster.spec.monitoring
    server = site.cluster.hosts.get(wanted.server or "")
    only_for = [*wanted.scrapers, *(server.addresses.values() if server else ())]
    content = template(
        "exporter.service", script=_ADDRESS_SCRIPT, job=job, port=port, only_for=only_for
    )
    yield from named_packages(host, ["nftables"])
    # Before the package, which starts the exporter.
    yield _address_script(site, network)
    yield Folder(name=folder)
    yield File(name=f"{folder}/hpcdeploy.conf", content=content.encode())
    if job == "node":
        yield from packages(host, "node-exporter")
    else:
        yield from named_packages(host, ["datacenter-gpu-manager-exporter"])
    yield Service(
        name=unit,
        stamp=site.stamp(unit),
        inputs=(_ADDRESS_SCRIPT, f"{folder}/hpcdeploy.conf"),
        revision=_addressing(site, host.group, network),
        ready=f"ss -Hltn sport = :{port} | grep -q .",
        unless="" if job == "node" else NO_GPU,
        cost="live",
    )


@shared_by_hosts
def _addressing(site: Site, group: Group, network: str | None) -> str:
    """Changes with the hosts' addresses, which an exporter takes when it starts."""
    rule = group.spec.addresses.get(network or "")
    text = str(sorted(rule.items()) if isinstance(rule, dict) else rule)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@component("base", "site", keys=("monitoring",))
def monitoring(site: Site, host: Host) -> Iterator[Resource]:
    for job, port in exporters_of(site.cluster, host).items():
        yield from _exporter(site, host, job, port)
    if host is site.cluster.controller:
        yield from (
            Folder(name=TARGETS.rpartition("/")[0]),
            File(name=TARGETS, content=targets(site.cluster)),
        )
