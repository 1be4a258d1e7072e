"""Prometheus and Alertmanager on `monitoring.server`, and the scheduler's metrics for them."""

import json
from collections.abc import Iterator
from importlib import resources
from typing import Any

import yaml

from hpcdeploy.agent import alertmanager
from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.agent.healing import metrics
from hpcdeploy.components.component import Site, component, packages, template
from hpcdeploy.components.monitoring import exporters_of, targets
from hpcdeploy.components.program import program_file
from hpcdeploy.components.timer import timer
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.lock_hosts import place_of_records
from hpcdeploy.state.resources import Command, File, Folder, Resource, Secret, Service

FOLDER = "/etc/hpcdeploy/monitoring"
# Where the distributions' node exporters look.
_TEXTFILES = "/var/lib/prometheus/node-exporter"
_PROMETHEUS = "127.0.0.1:9090"
_ALERTMANAGER = "127.0.0.1:9093"


def alert_rules(cluster: Cluster) -> bytes:
    has = {
        None: True,
        "scheduler": cluster.queue,
        "health_check": cluster.health_interval,
        "gpus": any(group.spec.gpus for group in cluster.groups.values()),
    }
    rules = []
    for rule in yaml.safe_load((resources.files("hpcdeploy.catalog") / "alerts.yaml").read_bytes()):
        if has[rule.pop("needs", None)]:
            rule["labels"] = {"severity": rule.pop("severity")}
            rule["annotations"] = {"summary": rule.pop("summary")}
            rules.append(rule)
    return _yaml({"groups": [{"name": "hpcdeploy", "rules": rules}]})


def _yaml(data: object) -> bytes:
    return yaml.safe_dump(data, sort_keys=False).encode()


def _configuration(cluster: Cluster) -> bytes:
    login = {"username": alertmanager.USER, "password_file": f"{FOLDER}/password"}
    return _yaml(
        {
            "global": {
                "scrape_interval": "15s",
                "evaluation_interval": "15s",
                "external_labels": {"cluster": cluster.name},
            },
            "rule_files": [f"{FOLDER}/rules.yml"],
            "alerting": {
                "alertmanagers": [
                    {"basic_auth": login, "static_configs": [{"targets": [_ALERTMANAGER]}]}
                ]
            },
            "scrape_configs": [
                {
                    "job_name": "hpcdeploy",
                    "honor_labels": True,
                    "file_sd_configs": [{"files": [f"{FOLDER}/targets.json"]}],
                }
            ],
        }
    )


@component("base", "site", keys=("monitoring",))
def prometheus(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    wanted = cluster.spec.monitoring
    if not wanted or not wanted.server:
        return
    if cluster.queue and host is cluster.controller and exporters_of(cluster, host):
        yield from _scheduler_metrics(site)
    if host.name == wanted.server:
        yield from _server(site, host)


def _scheduler_metrics(site: Site) -> Iterator[Resource]:
    path = f"{_TEXTFILES}/hpcdeploy-scheduler.prom"
    call = f"main({place_of_records(site.cluster)!r}, {path!r})"
    program = program_file("/usr/local/sbin/hpcdeploy-metrics", call, metrics.__name__)
    yield program
    what = "Write the scheduler's metrics"
    yield from timer(site, "hpcdeploy-metrics", 30, what=what, command=program.name)


def _drop_in(unit: str, command: str, before: str | None = None) -> tuple[Folder, File]:
    folder = f"/etc/systemd/system/{unit}.service.d"
    text = template("monitoring.service", command=command, before=before)
    return Folder(name=folder), File(name=f"{folder}/hpcdeploy.conf", content=text.encode())


def _server(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    yield Command(
        name="no other Prometheus",
        guard=f"[ -d {FOLDER} ] || ! systemctl is-active -q prometheus prometheus-alertmanager || "
        f"! {GuardAnswer('a Prometheus of the site runs there', replaces=True).echo()}",
        script="true",
        needs_adopt=True,
    )
    yield from (Folder(name="/etc/hpcdeploy"), Folder(name=FOLDER))
    files = (
        File(name=f"{FOLDER}/rules.yml", content=alert_rules(cluster)),
        File(name=f"{FOLDER}/prometheus.yml", content=_configuration(cluster)),
    )
    yield from (*files, File(name=f"{FOLDER}/targets.json", content=targets(cluster)))
    secrets = tuple(_secrets(cluster))
    prepare = program_file(
        f"{FOLDER}/prepare-alertmanager", _preparing(cluster), alertmanager.__name__
    )
    # Before the packages, which start both on every address.
    own = _drop_in(
        "prometheus",
        f"/usr/bin/prometheus --config.file={FOLDER}/prometheus.yml "
        f"--storage.tsdb.path=/var/lib/prometheus/hpcdeploy --web.listen-address={_PROMETHEUS}",
    )
    alerting = _drop_in(
        "prometheus-alertmanager",
        f"/usr/bin/prometheus-alertmanager --config.file={FOLDER}/alertmanager.yml "
        f"--storage.path=/var/lib/prometheus/alertmanager --web.config.file={FOLDER}/web.yml "
        f"--web.listen-address={_ALERTMANAGER} --cluster.listen-address=",
        prepare.name,
    )
    yield from secrets
    yield from (prepare, *own, *alerting)
    yield from packages(host, "prometheus")
    for unit, address, inputs in (
        ("prometheus-alertmanager", _ALERTMANAGER, (*secrets, prepare, alerting[1])),
        ("prometheus", _PROMETHEUS, (*files, own[1])),
    ):
        yield Service(
            name=unit,
            stamp=site.stamp(unit),
            inputs=tuple(resource.name for resource in inputs),
            ready=f"ss -Hltn src {address} | grep -q .",
            cost="live",
        )


def _secrets(cluster: Cluster) -> Iterator[Secret]:
    wanted = cluster.spec.monitoring
    assert wanted
    sources = {
        "webhook": wanted.webhook_file,
        "mail-password": wanted.mail and wanted.mail.password_file,
    }
    for name, source in sources.items():
        if source and cluster.controller:
            controller = cluster.controller.name
            yield Secret(name=f"{FOLDER}/{name}", controller=controller, source=source, mode=0o400)


def _preparing(cluster: Cluster) -> str:
    wanted = cluster.spec.monitoring
    assert wanted
    keys: dict[str, Any] | None = None
    if mail := wanted.mail:
        # Alertmanager reads addresses as templates.
        keys = {
            "to": ", ".join(mail.to).replace("{{", '{{ "{{" }}'),
            "from": mail.sender.replace("{{", '{{ "{{" }}'),
            "smarthost": mail.server,
            "require_tls": mail.tls,
        }
        if mail.password_file:
            keys["auth_username"] = mail.user or mail.sender
    return f"main({FOLDER!r}, {keys!a}, {bool(wanted.webhook_file)})"


# A title, a query, its legend, and its unit.
_PANELS = (
    ("Nodes", "count by (state) (hpcdeploy_node_state)", "{{state}}", "none"),
    ("Jobs", "sum by (partition, state) (hpcdeploy_jobs)", "{{partition}} {{state}}", "none"),
    ("GPUs", '{__name__=~"hpcdeploy_gpus(_used)?"}', "{{__name__}}", "none"),
    ("Failed checks", "hpcdeploy_node_fault", "{{host}} {{check}}", "none"),
    ("GPU use", "avg by (instance) (DCGM_FI_DEV_GPU_UTIL)", "{{instance}}", "percent"),
    ("Hottest GPU", "max by (instance) (DCGM_FI_DEV_GPU_TEMP)", "{{instance}}", "celsius"),
    (
        "InfiniBand traffic",
        "sum by (instance) (rate(node_infiniband_port_data_transmitted_bytes_total[5m]))",
        "{{instance}}",
        "Bps",
    ),
    (
        "Fullest disk",
        "max by (instance) (1 - node_filesystem_avail_bytes / node_filesystem_size_bytes)",
        "{{instance}}",
        "percentunit",
    ),
)


def dashboard(cluster: Cluster) -> bytes:
    """For Grafana's import."""
    panels = [
        {
            "id": index + 1,
            "type": "timeseries",
            "title": title,
            "datasource": {"type": "prometheus", "uid": "${source}"},
            "gridPos": {"x": index % 2 * 12, "y": index // 2 * 8, "w": 12, "h": 8},
            "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
            "targets": [{"refId": "A", "expr": query, "legendFormat": legend}],
        }
        for index, (title, query, legend, unit) in enumerate(_PANELS)
    ]
    document = {
        "title": cluster.name,
        "schemaVersion": 39,
        "time": {"from": "now-24h", "to": "now"},
        "refresh": "1m",
        "templating": {"list": [{"name": "source", "type": "datasource", "query": "prometheus"}]},
        "panels": panels,
    }
    return json.dumps(document, indent=1).encode() + b"\n"
