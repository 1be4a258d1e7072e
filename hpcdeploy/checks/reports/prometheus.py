"""Metrics for node_exporter's textfile collector.

Labels are names that `lint` has checked, so none needs escaping.
"""

from hpcdeploy.checks.reports import STATUSES, Findings


def prometheus(findings: Findings) -> str:
    cluster = f'cluster="{findings.record.cluster}"'
    statuses: dict[str, float] = {}
    figures: dict[str, float] = {}
    # A check may speak of a host once for each network, and a series may appear only once.
    for result in findings.worst_first():
        for host in result.hosts or ("",):
            statuses.setdefault(
                f'{cluster},check="{result.id}",host="{host}"', STATUSES.index(result.status)
            )
        for host, value in result.figures().items():
            figures.setdefault(
                f'{cluster},check="{result.id}",host="{host}",unit="{result.unit}"', value
            )
    families = (
        (
            "check_status",
            "The worst finding of a check on a host: 0 pass, 1 skip, 2 warn, 3 fail.",
            statuses,
        ),
        ("check_measured", "The figure that a check measured on a host.", figures),
        (
            "validate_timestamp_seconds",
            "When the hosts were checked.",
            {cluster: round(findings.record.time)},
        ),
    )
    lines = []
    for name, meaning, series in families:
        lines += [f"# HELP hpcdeploy_{name} {meaning}", f"# TYPE hpcdeploy_{name} gauge"]
        lines += [
            f"hpcdeploy_{name}{{{labels}}} {value}" for labels, value in sorted(series.items())
        ]
    return "\n".join(lines) + "\n"
