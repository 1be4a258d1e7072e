"""init, lint and schema."""

import json
from pathlib import Path

from hpcdeploy.cli.report import Report
from hpcdeploy.problems import BadInput, Problem
from hpcdeploy.spec import loader
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.models import json_schema


def load(report: Report, file: Path, lab: bool) -> Cluster:
    cluster, warnings = loader.load(file, lab)
    report.add(warnings)
    report.print_problems()
    return cluster


def init(report: Report, output: Path) -> None:
    from hpcdeploy.importers.this_machine import describe_this_machine

    text = describe_this_machine()
    try:
        with output.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise BadInput(
            Problem("output", f"{error.strerror}.", "Name another file with -o.", file=str(output))
        ) from None
    report.fields["file"] = str(output)
    report.print(f"Wrote {output}. Next: hpcdeploy apply {output}")


def lint(report: Report, file: Path, lab: bool) -> None:
    report.fields["summary"] = None
    cluster = load(report, file, lab)
    partitions = {name: len(cluster.partition_hosts(name)) for name in cluster.partitions}
    hosts, compute = len(cluster.hosts), len(cluster.with_role("compute"))
    gpus = sum(host.group.spec.gpu_count for host in cluster.hosts.values())
    report.fields["summary"] = {"hosts": hosts, "compute_nodes": compute, "gpus": gpus, "partitions": partitions}
    listed = ", ".join(f"{name} ({size})" for name, size in partitions.items()) or "none"
    report.print(f"{file} is valid. Hosts: {hosts}, compute nodes: {compute}, GPUs: {gpus}, partitions: {listed}.")


def schema(report: Report) -> None:
    report.fields["schema"] = json_schema()
    report.print(json.dumps(report.fields["schema"], indent=2))
