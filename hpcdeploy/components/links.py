"""Each interface's address and MTU: on the live link, and in the host's network back end."""

from collections.abc import Iterator

from hpcdeploy import catalog
from hpcdeploy.agent.changes import back_ends
from hpcdeploy.agent.changes.links import Wanted, live
from hpcdeploy.agent.changes.steps import REVERT_SECONDS
from hpcdeploy.components.component import Site, component, shared_by_hosts
from hpcdeploy.components.program import program
from hpcdeploy.spec.cluster import Group, Host
from hpcdeploy.spec.values import Numbered
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import Resource


@component("network")
def links(site: Site, host: Host) -> Iterator[Resource]:
    networks = site.cluster.spec.networks
    if names := tuple(
        name for name in host.addresses if networks[name].mtu or networks[name].interface
    ):
        # Only a group's addresses set it apart from another.
        yield from _links(
            site, names, host.group if any(networks[name].interface for name in names) else None
        )


def _wanted(site: Site, name: str, group: Group | None) -> Wanted:
    network = site.cluster.spec.networks[name]
    datagram = catalog.link(network.kind).datagram
    mode = (
        ("connected" if network.mtu > datagram else "datagram")
        if datagram and network.mtu
        else None
    )
    wanted = Wanted(name, str(network.subnet), network.mtu, mode=mode)
    if not group or not network.interface:
        return wanted
    rule = group.spec.addresses[name]
    if isinstance(rule, dict):
        return wanted._replace(
            interface=network.interface, address={host: str(rule[host]) for host in sorted(rule)}
        )
    return wanted._replace(
        interface=network.interface,
        address=f"{rule.base}+" if isinstance(rule, Numbered) else str(rule),
    )


@shared_by_hosts
def _links(site: Site, names: tuple[str, ...], group: Group | None) -> tuple[Resource, ...]:
    wanted, folder = (
        [_wanted(site, name, group) for name in names],
        f"{state_folder(site.cluster)}/links",
    )
    # Any of them may share a bond or a port with the one that carries SSH.
    remote = site.cluster.connection != "local"
    undone = f" A change that cuts SSH is undone within {REVERT_SECONDS} s." if remote else ""
    return (
        program(
            live,
            wanted,
            folder,
            revert="links" if remote else None,
            name="links",
            cost="restart",
            disturbs_jobs=True,
            remedy=(
                "Check the host's interfaces, "
                f"and that its adapters and switch ports carry the MTU.{undone}"
            ),
        ),
        # After the live change, so that an MTU which cuts SSH is never made to last.
        program(
            back_ends.at_boot,
            wanted,
            folder,
            revert="boot" if remote else None,
            name="links at boot",
            disturbs_jobs=True,
            undo=(
                f'for step in {folder}/*.sh; do [ ! -e "$step" ] || sh "$step" || true; done; '
                f"rm -rf {folder}"
            ),
            remedy=f"Check the host's own network configuration.{undone}",
        ),
    )
