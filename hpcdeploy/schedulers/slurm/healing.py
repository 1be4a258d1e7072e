"""The health check on each node, and the timer on the controller that acts on its reports."""

from collections.abc import Iterator

from hpcdeploy.agent.health import healer, local, node
from hpcdeploy.agent.health.expected import Expected
from hpcdeploy.components.component import Site, component, shared_by_hosts
from hpcdeploy.components.health import expected_of
from hpcdeploy.components.program import program_file
from hpcdeploy.components.timer import timer
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import File, Resource

# The most seconds between two looks at the reports. A prolog waits for one.
_LONGEST_TICK = 15


def health_check(site: Site, host: Host) -> Iterator[File]:
    assert site.cluster.spec.scheduler
    if interval := site.cluster.spec.scheduler.health_check:
        yield _program(site, expected_of(site.cluster, host), interval)


@shared_by_hosts
def _program(site: Site, expected: Expected, interval: int) -> File:
    call = f"main({expected!r}, {interval}, sys.argv[1:])"
    return program_file(conf.HEALTH_CHECK, call, local.__name__, *local.modules(), node.__name__)


@component("scheduler", "site")
def healing(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    assert cluster.spec.scheduler
    if not (interval := cluster.spec.scheduler.health_check):
        return
    if host is cluster.controller:
        servers = {store.server for store in cluster.spec.storage.values()}
        nodes = cluster.with_role("compute")
        rules = healer.Rules(
            state_folder(cluster),
            cluster.spec.healing.most_nodes(len(nodes)),
            cluster.spec.healing.reboot,
            tuple(n.name for n in nodes if n.has("controller", "login") or n.name in servers),
        )
        program = program_file(f"{conf.FOLDER}/heal", f"main({rules!r})", healer.__name__)
        yield program
        yield from timer(
            site,
            "hpcdeploy-heal",
            max(min(interval // 2, _LONGEST_TICK), 1),
            what="Drain and resume nodes by their health checks",
            condition="systemctl is-active --quiet slurmctld",
            command=program.name,
        )
    if host.has("compute"):
        # Slurm's commands find the fetched configuration through a link that goes with slurmd.
        fetched = f"{conf.setting(cluster, 'SlurmdSpoolDir')}/conf-cache/slurm.conf"
        own = f"{conf.FOLDER}/slurm.conf" if host.has("controller") else fetched
        # systemd's %l is the short host name. With it, hosts can share the unit and its play.
        name = "%l" if "." not in host.name and host.manages("base") else host.name
        yield from timer(
            site,
            "hpcdeploy-watch-slurmd",
            max(interval // 2, 1),
            what="Report that slurmd is not running",
            condition="sh -c '! systemctl is-active --quiet slurmd'",
            command=f"env SLURMD_NODENAME={name} SLURM_CONF={own} "
            f"{conf.HEALTH_CHECK} without-slurmd",
        )
