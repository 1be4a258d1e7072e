"""Each host knows its own name and every other's."""

import hashlib
from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import HOST, Block, Command, Resource


@component("base")
def names(site: Site, host: Host) -> Iterator[Resource]:
    if host.name != "localhost":
        # Only the part before the first dot counts, so a host keeps its domain.
        yield Command(
            name="hostname",
            guard=(
                f"now=$(uname -n); want={HOST}\n"
                f'[ "${{now%%.*}}" = "${{want%%.*}}" ] || ! echo "is $now"'
            ),
            script=f'echo "{HOST}" > /etc/hostname; hostname "{HOST}"',
            disturbs_jobs=True,
        )
    if table := _table(site):
        yield Block(name="/etc/hosts", text=table)
    if host.addresses and not any(address.is_loopback for address in host.addresses.values()):
        yield _off_loopback(site)
        yield _cloud_init(site)


@shared_by_hosts
def _table(site: Site) -> str:
    lines = []
    for host in site.cluster.hosts.values():
        main = host.ssh_address or next(iter(host.addresses.values()), None)
        for network, address in host.addresses.items():
            short = host.name.partition(".")[0]
            own = dict.fromkeys([host.name, short]) if address == main else [f"{short}-{network}"]
            lines.append(f"{address} {' '.join(own)}")
    return "\n".join(lines)


@shared_by_hosts
def _off_loopback(site: Site) -> Command:
    # Installers map the name to 127.0.1.1. Gloo and Slurm then offer that address to other hosts.
    return Command(
        name="name off loopback",
        guard=template("off-loopback.sh", write=False),
        script=template("off-loopback.sh", write=True),
    )


@shared_by_hosts
def _cloud_init(site: Site) -> Command:
    """With `manage_etc_hosts`, cloud-init writes /etc/hosts from a template at every boot."""
    block = f"{Block.BEGIN}\n{_table(site)}\n{Block.END}\n"
    values = {"marked": f"/^{Block.BEGIN}$/,/^{Block.END}$/"}
    digest = hashlib.sha256(block.encode()).hexdigest()
    return Command(
        name="names in cloud-init's template",
        guard=template("cloud-init-hosts.sh", step="guard", digest=digest, **values),
        script=template("cloud-init-hosts.sh", step="script", **values),
        undo=template("cloud-init-hosts.sh", step="undo", **values),
    )
