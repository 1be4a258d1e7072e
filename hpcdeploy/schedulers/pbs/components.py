"""OpenPBS, from the site's repository."""

from collections.abc import Iterator

from hpcdeploy.agent.schedulers.pbs import ON_PATH
from hpcdeploy.agent.schedulers.settings.qmgr import Qmgr
from hpcdeploy.components.component import Site, component, system_of, template
from hpcdeploy.schedulers.pbs import conf as pbs_conf
from hpcdeploy.schedulers.pbs.conf import HOME
from hpcdeploy.schedulers.settings import SettingsSync
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import HOST, Command, File, Package, Resource, Service

# OpenHPC's names, and those of OpenPBS's own packages.
_PACKAGES = {"dnf": "openpbs-{part}-ohpc", "apt": "openpbs-{part}"}
_REMEDY = (
    "Mend what qmgr names; native keys come from `settings`. "
    "A queue or a node that has jobs cannot be removed."
)


@component("scheduler", "controller")
def pbs(site: Site, host: Host) -> Iterator[Resource]:
    cluster, serves, computes = site.cluster, host.has("controller"), host.has("compute")
    if not host.has("controller", "login", "compute"):
        return
    assert cluster.spec.scheduler
    # Each of the three holds the next, and conflicts with it.
    part, installer = (
        "server" if serves else "execution" if computes else "client",
        system_of(host).installer,
    )
    name = (cluster.spec.scheduler.packages or _PACKAGES[installer]).replace("{part}", part)
    remedy = (
        "No distribution has OpenPBS. "
        "Give the host OpenHPC's repository or your own, and see `scheduler.packages`."
    )
    yield Package(name=name, installer=installer, remedy=remedy)
    texts = {"/etc/pbs.conf": pbs_conf.pbs_conf(cluster, host)}
    texts |= {f"{HOME}/mom_priv/config": pbs_conf.mom_config(cluster, host)} if computes else {}
    for path, lines in texts.items():
        # Stopping a MoM ends its jobs.
        yield File(
            name=path,
            content=template("lines", lines=lines).encode(),
            needs_adopt=True,
            disturbs_jobs=computes,
        )
    if not serves and not computes:
        return
    ready = (
        "qstat -B"
        if serves
        else f'pbsnodes "{HOST}" | grep "^ *state =" | grep -qv "down\\|unknown"'
    )
    remedy = (
        f"Look at the logs under {HOME}. "
        "Every host's name must resolve, and SELinux must not enforce."
    )
    yield Service(
        name="pbs",
        stamp=site.stamp("pbs"),
        inputs=tuple(texts),
        ready=f"{ON_PATH}; {ready}",
        remedy=remedy,
    )
    if serves:
        sync = SettingsSync(site, pbs_conf.objects(cluster), Qmgr)
        yield from (*sync.files(), sync.command("queues and nodes", _REMEDY))
        values = {"home": HOME, "resources": list(pbs_conf.RESOURCES)}
        yield Command(
            name="resources of the PBS scheduler",
            guard=template("pbs-resources.sh", **values, write=False),
            script=template("pbs-resources.sh", **values, write=True),
        )


COMPONENTS = (pbs,)
