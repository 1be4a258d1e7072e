"""What each host is told to do in an upgrade."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hpcdeploy.agent.slurm_upgrade.order import Daemon, Database, Order
from hpcdeploy.components.component import system_of
from hpcdeploy.schedulers.slurm import accounts, conf, packages, pyxis
from hpcdeploy.schedulers.slurm.accounting import CONVERTING, PATIENCE
from hpcdeploy.spec.cluster import Cluster, Group, Host
from hpcdeploy.state.parts import Part, state_folder
from hpcdeploy.state.resources import HOST, Service

# The one with the daemons.
COMPONENT = "slurm"
# The controller has heard from the slurmd that is installed now.
_REGISTERED = (
    f'timeout 3 scontrol show node "{HOST}" | grep -qF "Version=$(slurmd -V | cut -d" " -f2)"'
)


def folder(cluster: Cluster) -> str:
    return f"{state_folder(cluster)}/slurm-upgrade"


def orders(cluster: Cluster, parts: Sequence[Part], hosts: Sequence[Host]) -> dict[str, Order]:
    services: dict[str, dict[str, Service]] = defaultdict(dict)
    for part in (part for part in parts if part.component == COMPONENT):
        services[part.host] = {r.name: r for r in part.resources if isinstance(r, Service)}
    alike: dict[Group | Host, Order] = {}
    given = {}
    for host in hosts:
        kind = host if host.has("controller") else host.group
        if kind not in alike:
            alike[kind] = _order(cluster, host, services[host.name])
        given[host.name] = alike[kind]
    return given


def _order(cluster: Cluster, host: Host, services: Mapping[str, Service]) -> Order:
    is_first = host is cluster.controller
    release = conf.release(cluster, host.group)
    return Order(
        release=release,
        installer=system_of(host).installer,
        client=packages.client(cluster, system_of(host)),
        folder=folder(cluster),
        daemons=tuple(_daemons(services, is_first)),
        plugins=(pyxis.PACKAGE,) if conf.has_pyxis(cluster) else (),
        needs_pmix=conf.setting(cluster, "MpiDefault").startswith("pmix"),
        state=conf.state_folder(cluster) if is_first else "",
        database=_database(cluster, release, services.get("slurmdbd")),
        is_standby=host.has("controller") and not is_first,
    )


def _daemons(services: Mapping[str, Service], is_first: bool) -> Iterator[Daemon]:
    if own := services.get("slurmctld"):
        # It may have many jobs to read.
        yield Daemon(own.name, own.ready, own.before, own.after, seconds=900)
    if own := services.get("slurmd"):
        # Under a running controller it answers until the last moment, since the controller ends
        # the jobs of a node that is silent for too long.
        yield Daemon(own.name, f"{own.ready} && {_REGISTERED}", waits=is_first)


def _database(cluster: Cluster, release: str, slurmdbd: Service | None) -> Database | None:
    if not slurmdbd:
        return None
    # The unit of slurmdbd looks for these two before it starts.
    kept = f"{state_folder(cluster)}/slurmdbd"
    return Database(
        dump=accounts.DUMP,
        dump_file=f"{kept}/before-{release}.sql.gz",
        release_file=f"{kept}/release",
        daemon=Daemon(slurmdbd.name, slurmdbd.ready, seconds=PATIENCE, busy=CONVERTING),
    )
