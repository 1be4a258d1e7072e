"""The health check on each node, and the timer on the controller that acts on its reports."""

import hashlib
import json
import shlex
from collections.abc import Iterator

from hpcdeploy.agent.healing import examiner, healer, node, rules
from hpcdeploy.agent.health import local
from hpcdeploy.agent.health.expected import Expected
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.engine.launch import program
from hpcdeploy.checks.engine.pythons import ENVIRONMENT_PYTHON, LAB_LOAD, torch_environments
from hpcdeploy.components.component import Site, component, shared_by_hosts
from hpcdeploy.components.health import expected_of
from hpcdeploy.components.program import program_file
from hpcdeploy.components.timer import timer
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.schedulers.slurm.job_checks import check_socket
from hpcdeploy.spec.bmcs import bmcs_of
from hpcdeploy.spec.cluster import Cluster, Group, Host
from hpcdeploy.spec.lab import in_containers
from hpcdeploy.state.lock_hosts import place_of_records
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import File, Resource

# The most seconds between two looks at the reports.
_LONGEST_TICK = 15
# Within the job's time limit.
_LOAD_SECONDS = 240


def health_check(site: Site, host: Host) -> Iterator[File]:
    if site.cluster.health_interval:
        load_test = None
        if _is_load_tested(site.cluster, host.group):
            load_test = _load_test(site, host.group, _torch_environments(site).get(host.name))
        yield _program(site, expected_of(site.cluster, host), load_test)


@shared_by_hosts
def _program(site: Site, expected: Expected, load_test: examiner.LoadTest | None) -> File:
    cluster = site.cluster
    kind = hashlib.sha256(repr(expected).encode()).hexdigest()[:8]
    settings = node.Settings(kind, cluster.health_interval, f"{state_folder(cluster)}/health.json")
    call = f"main({settings!r}, {expected!r}, {load_test!r}, sys.argv[1:])"
    modules = (*local.modules(), node.__name__)
    return program_file(conf.HEALTH_CHECK, call, *modules)


def _is_load_tested(cluster: Cluster, group: Group) -> bool:
    """A job sees only one MIG instance at a time."""
    wanted = cluster.spec.healing.load_test != "off"
    return wanted and bool(group.spec.gpus) and not group.spec.has_mig


@shared_by_hosts
def _torch_environments(site: Site) -> dict[str, str]:
    return torch_environments(site.cluster, cuda=True)


@shared_by_hosts
def _load_test(site: Site, group: Group, environment: str | None) -> examiner.LoadTest:
    """With the Python that `validate` would take. Users may own it, so it never runs as root."""
    cluster = site.cluster
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | cluster.spec.variables | group.spec.variables
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    if group.spec.python:
        python = f"env {group.spec.python}"
    elif in_containers(cluster):
        python = LAB_LOAD
    elif environment:
        lines.append(f". {cluster.prefix}/activate/{environment} || exit")
        python = ENVIRONMENT_PYTHON
    else:
        python = "python3"
    lines.append(f"exec {program('gpu', 'cuda', python=python)}")
    command = Run(shlex.join(["exec", "bash", "-c", "\n".join(lines)]), _LOAD_SECONDS, "nobody")
    models = {entry.model for entry in group.spec.gpus}
    family = f"{group.name} {min(models)}" if len(models) == 1 else ""
    return examiner.LoadTest(command, group.spec.gpu_count, family)


def _rules(cluster: Cluster) -> rules.Rules:
    allowed = cluster.spec.healing
    servers = {store.server for store in cluster.spec.storage.values()}
    nodes = [cluster.hosts[name] for name in cluster.healed_nodes]
    needed = {n.name for n in nodes if n.has("controller", "login") or n.name in servers}
    return rules.Rules(
        nodes=fold(cluster.healed_nodes),
        interval=cluster.health_interval,
        max_out=allowed.most_nodes(len(nodes)),
        reboot=allowed.reboot,
        never_rebooted=fold(needed),
        load_tested=fold(n.name for n in nodes if _is_load_tested(cluster, n.group)),
        load_interval=0 if allowed.load_test == "off" else allowed.load_test,
        power_cycled=fold(
            n.name for n in nodes if allowed.reboot and n.bmc_address and n.name not in needed
        ),
        frozen_after=allowed.frozen_after,
    )


def _bmcs(cluster: Cluster) -> File:
    """With where each host's sshd listens, which the healer tries before it cuts the power."""
    listed = {}
    for name, bmc in bmcs_of(cluster).items():
        host = cluster.hosts[name]
        port = None if cluster.connection == "lab" else host.group.ssh.port
        listed[name] = {"bmc": vars(bmc), "ssh": [str(host.ssh_address or name), port or 22]}
    return File(name=rules.BMCS, content=f"{json.dumps(listed, indent=1)}\n".encode(), mode=0o600)


@component("scheduler", "site")
def healing(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    if not (interval := cluster.health_interval):
        return
    if host is cluster.controller:
        allowed = _rules(cluster)
        text = json.dumps(vars(allowed), indent=1) + "\n"
        yield File(name=rules.PATH, content=text.encode())
        if allowed.power_cycled:
            yield _bmcs(cluster)
        call = f"main({place_of_records(cluster)!r})"
        heal = program_file(f"{conf.FOLDER}/heal", call, healer.__name__)
        yield heal
        yield from timer(
            site,
            healer.UNIT,
            max(min(interval // 2, _LONGEST_TICK), 1),
            what="Drain and resume nodes by their health checks",
            condition="systemctl is-active --quiet slurmctld",
            command=heal.name,
        )
    if host.has("compute"):
        # systemd's %l is the short host name. With it, hosts can share the unit and its play.
        name = "%l" if "." not in host.name and host.manages("base") else host.name
        yield from _node_timers(site, name, host.has("controller"))


@shared_by_hosts
def _node_timers(site: Site, name: str, is_controller: bool) -> tuple[Resource, ...]:
    cluster = site.cluster
    # Slurm's commands find the fetched configuration through a link that goes with slurmd.
    fetched = f"{conf.setting(cluster, 'SlurmdSpoolDir')}/conf-cache/slurm.conf"
    own = f"{conf.FOLDER}/slurm.conf" if is_controller else fetched
    command = f"env SLURMD_NODENAME={name} SLURM_CONF={own} {conf.HEALTH_CHECK}"
    timers = [
        *timer(
            site,
            "hpcdeploy-watch-slurmd",
            max(cluster.health_interval // 2, 1),
            what="Report that slurmd is not running",
            condition="sh -c '! systemctl is-active --quiet slurmd'",
            command=f"{command} without-slurmd",
        )
    ]
    if conf.has_own_health_check(cluster):
        timers += timer(
            site,
            "hpcdeploy-health-check",
            cluster.health_interval,
            what="Check this node, since Slurm runs the site's own health check",
            condition="systemctl is-active --quiet slurmd",
            command=f"{command} now",
        )
    return (*timers, *check_socket(site, command))
