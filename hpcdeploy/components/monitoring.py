"""Prometheus exporters, and on the controller the list of them."""

import json
from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, named_packages, packages
from hpcdeploy.components.nvidia import NO_GPU
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.resources import File, Folder, Resource, Service

TARGETS = "/etc/hpcdeploy/prometheus-targets.json"


def exporters_of(cluster: Cluster, host: Host) -> dict[str, int]:
    """Each one's port, by the name of its job in Prometheus."""
    if not (wanted := cluster.spec.monitoring) or not host.manages("base"):
        return {}
    gpus = wanted.dcgm_exporter and host.group.spec.gpus and host.manages("nvidia")
    return ({"node": 9100} if wanted.node_exporter else {}) | ({"dcgm": 9400} if gpus else {})


def targets(cluster: Cluster) -> bytes:
    """In the form of Prometheus's `file_sd_configs`."""
    entries = []
    for host in cluster.hosts.values():
        address = host.ssh_address or host.name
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


@component("base", "site", keys=("monitoring",))
def monitoring(site: Site, host: Host) -> Iterator[Resource]:
    def service(name: str, port: int, unless: str = "") -> Service:
        listens = f"ss -Hltn sport = :{port} | grep -q ."
        return Service(
            name=name, stamp=site.stamp(name), inputs=(), ready=listens, unless=unless, cost="live"
        )

    exporters = exporters_of(site.cluster, host)
    if port := exporters.get("node"):
        yield from packages(host, "node-exporter")
        yield service("prometheus-node-exporter", port)
    if port := exporters.get("dcgm"):
        yield from named_packages(host, ["datacenter-gpu-manager-exporter"])
        yield service("nvidia-dcgm-exporter", port, NO_GPU)
    if host is site.cluster.controller:
        yield from (
            Folder(name=TARGETS.rpartition("/")[0]),
            File(name=TARGETS, content=targets(site.cluster)),
        )
