"""The MTU of each interface, which is found by its subnet."""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, File, Resource, Service

_UNIT = "hpcdeploy-mtu"
_SCRIPT = "/usr/local/sbin/hpcdeploy-mtu"
REVERT_SECONDS = 45


@component("network")
def mtu(site: Site, host: Host) -> Iterator[Resource]:
    networks = tuple(name for name in host.addresses if site.cluster.spec.networks[name].mtu)
    for name in networks:
        yield _change(site, name, name == host.group.ssh_network and site.cluster.connection != "local")
    # After the live change, so that an MTU which cuts SSH is never made to last.
    if networks:
        yield from _at_boot(site, networks)


@shared_by_hosts
def _change(site: Site, name: str, carries_ssh: bool) -> Command:
    network = site.cluster.spec.networks[name]

    def script(step: str) -> str:
        return template("mtu.sh", network=network, step=step, revert=REVERT_SECONDS if carries_ssh else None)

    return Command(
        name=f"mtu of {name}",
        guard=script("guard"),
        script=script("change"),
        confirm=script("confirm") if carries_ssh else None,
        cost="restart",
        disturbs_jobs=True,
        remedy=f"Check that the host has its address in {network.subnet}, and that its adapter and switch port carry "
        f"{network.mtu}-byte frames. A change that cuts SSH is undone within {REVERT_SECONDS} s.",
    )


@shared_by_hosts
def _at_boot(site: Site, names: tuple[str, ...]) -> tuple[Resource, ...]:
    networks, unit = [site.cluster.spec.networks[name] for name in names], f"/etc/systemd/system/{_UNIT}.service"
    return (
        File(name=_SCRIPT, content=template("mtu-at-boot.sh", networks=networks).encode(), mode=0o755),
        File(name=unit, content=template("mtu.service", script=_SCRIPT).encode()),
        Service(name=_UNIT, stamp=site.stamp(_UNIT), inputs=(_SCRIPT, unit), cost="live"),
    )
