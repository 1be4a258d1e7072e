"""RDMA's libraries, modules and subnet manager, and the interfaces that NCCL and UCX are to take."""

from collections.abc import Iterator

from hpcdeploy.agent.changes import rdma as on_host
from hpcdeploy.catalog import System
from hpcdeploy.components import kernel
from hpcdeploy.components.component import (
    NOTICE,
    Site,
    component,
    packages,
    shared_by_hosts,
    system_of,
)
from hpcdeploy.components.program import program
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models.networks import Network
from hpcdeploy.spec.traffic import job_network
from hpcdeploy.state.resources import Block, Command, File, Folder, Resource, Service, excused

_MODULES = {
    "roce": ["ib_uverbs", "rdma_ucm"],
    "infiniband": ["ib_uverbs", "rdma_ucm", "ib_umad", "ib_ipoib"],
}
_MODULES["omnipath"] = [*_MODULES["infiniband"], "hfi1"]
_NO_KERNEL = excused("a container has no RDMA devices")


def _fabrics(site: Site, host: Host) -> list[Network]:
    return [
        network
        for name in host.addresses
        if (network := site.cluster.spec.networks[name]).kind != "ethernet"
    ]


@component("network")
def rdma(site: Site, host: Host) -> Iterator[Resource]:
    # A host may manage a fabric without an address on it.
    managed = [network for network, hosts in _managers(site) if host.name in hosts]
    if not (kinds := sorted({network.kind for network in (*_fabrics(site, host), *managed)})):
        return
    yield from packages(host, "rdma", *kinds, *(f"{network.kind}-manager" for network in managed))
    yield from _kernel_modules(
        system_of(host), [module for kind in kinds for module in _MODULES[kind]]
    )
    for kind in sorted({network.kind for network in managed}):
        yield from _manager(
            site, host, kind, max(network.mtu or 0 for network in managed if network.kind == kind)
        )


def _kernel_modules(system: System, names: list[str]) -> tuple[Resource, ...]:
    names = list(dict.fromkeys(names))
    return (
        Folder(name="/etc/modules-load.d"),
        File(
            name="/etc/modules-load.d/hpcdeploy-rdma.conf",
            content="\n".join([f"# {NOTICE}", *names, ""]).encode(),
        ),
        kernel.loaded("rdma modules", system, names, _NO_KERNEL),
    )


@shared_by_hosts
def _managers(site: Site) -> list[tuple[Network, frozenset[str]]]:
    networks = (network for _, network in sorted(site.cluster.spec.networks.items()))
    return [
        (network, site.cluster.names(network.subnet_manager))
        for network in networks
        if network.subnet_manager
    ]


def _manager(site: Site, host: Host, kind: str, mtu: int) -> Iterator[Resource]:
    inputs = []
    if kind == "infiniband" and mtu > 2044:
        # OpenSM gives IPoIB's broadcast group 2048 bytes unless it is told otherwise. 5 stands for
        # 4096.
        folder = "/etc/opensm" if system_of(host).installer == "apt" else "/etc/rdma"
        content = f"# {NOTICE}\nDefault=0x7fff, ipoib, mtu=5 : ALL=full;\n".encode()
        yield Folder(name=folder)
        yield File(
            name=f"{folder}/partitions.conf",
            content=content,
            needs_adopt=system_of(host).installer == "apt",
        )
        inputs.append(f"{folder}/partitions.conf")
    name = (
        "opensm"
        if kind == "infiniband"
        else "opa-fm"
        if system_of(host).installer == "apt"
        else "opafm"
    )
    yield Service(name=name, stamp=site.stamp(name), inputs=tuple(inputs), unless=_NO_KERNEL)


@component("network")
def interfaces(site: Site, host: Host) -> Iterator[Resource]:
    if host.has("compute") and (name := _job_network(site)):
        rails = tuple(
            on_host.Rail(str(n.subnet), tuple(n.adapters or ())) for n in _fabrics(site, host)
        )
        yield _interfaces(site, name, rails)


@shared_by_hosts
def _job_network(site: Site) -> str | None:
    return job_network(site.cluster)


@shared_by_hosts
def _interfaces(site: Site, name: str, rails: tuple[on_host.Rail, ...]) -> Command:
    files = f"{on_host.NCCL_CONF} {on_host.UCX_FOLDER}/ucx.conf"
    return program(
        on_host.interfaces,
        str(site.cluster.spec.networks[name].subnet),
        rails,
        name="interfaces of NCCL and UCX",
        undo=(
            f"for file in {files}; do [ ! -e $file ] || sed -i "
            f"'/^{Block.BEGIN}$/,/^{Block.END}$/d' $file; done"
        ),
        remedy="Check that the host has its address.",
    )
