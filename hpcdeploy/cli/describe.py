"""lint and schema."""

import json

from hpcdeploy.agent.report import Report
from hpcdeploy.cli.source import Source
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.models import json_schema


def lint(report: Report, source: Source) -> None:
    report.fields["summary"] = None
    report.print(f"{source.file} is valid. {summarise(report, source.load(report))}")


def summarise(report: Report, cluster: Cluster) -> str:
    """Records the summary, and gives it as a sentence."""
    partitions = {name: len(cluster.partition_hosts(name)) for name in cluster.partitions}
    hosts, compute = len(cluster.hosts), len(cluster.with_role("compute"))
    gpus = sum(host.group.spec.gpu_count for host in cluster.hosts.values())
    report.fields["summary"] = {
        "hosts": hosts,
        "compute_nodes": compute,
        "gpus": gpus,
        "partitions": partitions,
    }
    listed = ", ".join(f"{name} ({size})" for name, size in partitions.items()) or "none"
    return f"Hosts: {hosts}, compute nodes: {compute}, GPUs: {gpus}, partitions: {listed}."


def schema(report: Report) -> None:
    report.fields["schema"] = json_schema()
    report.print(json.dumps(report.fields["schema"], indent=2))
