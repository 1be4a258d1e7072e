"""Grid Engine, from Debian's packages."""

from collections.abc import Iterator

from hpcdeploy.agent.schedulers.settings.qconf import Qconf
from hpcdeploy.components.component import Site, component, packages, template
from hpcdeploy.schedulers.gridengine import conf as gridengine_conf
from hpcdeploy.schedulers.settings import SettingsSync
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import HOST, Command, File, Resource, Service

_MASTER = "/var/lib/gridengine/default/common/act_qmaster"
_DAEMONS = {"master": "sge_qmaster", "exec": "sge_execd"}
_DEFAULTS = "/etc/default/gridengine"
_REMEDY = (
    "Mend what qconf names; native keys come from `settings`. "
    "A queue or a host that has jobs cannot be removed."
)


@component("scheduler", "controller")
def gridengine(site: Site, host: Host) -> Iterator[Resource]:
    cluster, master = site.cluster, site.cluster.controller
    if not master or not host.has("controller", "login", "compute"):
        return
    # The packages keep their first answer for ever.
    yield Command(
        name="answer the questions of Grid Engine's packages",
        guard=f"[ -e {_MASTER} ] || ! echo 'not installed yet'",
        script=template("gridengine-answers.sh", master=master.name),
    )
    parts = ["master"] if host is master else []
    if host.has("compute"):
        parts.append("exec")
    # Before the packages, which would start their init scripts.
    yield from map(_unit, parts)
    yield from packages(host, *(f"gridengine-{part}" for part in ("client", *parts)))
    # A host that has this file already has a Grid Engine of its own, which then needs --adopt.
    lines = ["SGE_ROOT=/var/lib/gridengine", "SGE_CELL=default"]
    yield File(name=_DEFAULTS, content=template("lines", lines=lines).encode(), needs_adopt=True)
    if host is master:
        yield _service(site, "master", "qconf -sh")
        sync = SettingsSync(site, gridengine_conf.objects(cluster), Qconf)
        yield from (*sync.files(), sync.command("queues and hosts", _REMEDY))
    else:
        # The master writes its own, with the name that the resolver gives it.
        yield File(
            name=_MASTER, content=f"{master.name}\n".encode(), owner="sgeadmin", needs_adopt=True
        )
    if host.has("compute"):
        # Its architecture is known once it has reported.
        reported = f'qhost -h "{HOST}" | grep -q " lx-"'
        yield _service(site, "exec", reported, *([_MASTER] if host is not master else []))


def _unit(part: str) -> File:
    content = template("gridengine.service", daemon=_DAEMONS[part]).encode()
    return File(name=f"/etc/systemd/system/gridengine-{part}.service", content=content)


def _service(site: Site, part: str, ready: str, *inputs: str) -> Service:
    name, inputs = f"gridengine-{part}", (_DEFAULTS, _unit(part).name, *inputs)
    remedy = (
        "Look at the `messages` files under /var/spool/gridengine and /tmp. "
        "Every host's name must resolve."
    )
    return Service(name=name, stamp=site.stamp(name), inputs=inputs, ready=ready, remedy=remedy)


COMPONENTS = (gridengine,)
