"""Slurm's authentication: one random key, made on the controller and copied from there."""

from collections.abc import Iterator

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.components.component import Site, component, packages, template
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import Command, Resource, Secret, Service

_KEY = "/etc/munge/munge.key"


def _source(cluster: Cluster) -> str:
    return f"{state_folder(cluster)}/secrets/munge.key"


def new_key(cluster: Cluster) -> Run:
    """For the controller. From then on, every plan finds the hosts that lack the key."""
    return Run(template("munge-key.sh", key="/dev/null", source=_source(cluster)))


@component("scheduler", "controller")
def munge(site: Site, host: Host) -> Iterator[Resource]:
    controller = site.cluster.controller
    if not controller or not host.has("controller", "login", "compute"):
        return
    source = _source(site.cluster)
    if host is controller:
        # Before the package, which makes a key of its own: a key that is there now is the site's,
        # and is kept.
        not_yet = "hpcdeploy has no copy yet. If the controller has a key, that is kept"
        yield Command(
            name="munge key",
            guard=f"[ -s {source} ] || {{ echo '{not_yet}'; exit 1; }}",
            script=template("munge-key.sh", key=_KEY, source=source),
        )
    yield from packages(host, "munge")
    yield Secret(
        name=_KEY,
        controller=controller.name,
        source=source,
        owner="munge",
        mode=0o400,
        needs_adopt=True,
    )
    yield Service(
        name="munge", stamp=site.stamp("munge"), inputs=(_KEY,), ready="munge -n | unmunge"
    )
