"""IMEX, through which the hosts of an NVLink domain share GPU memory. NCCL stops without it."""

from collections.abc import Iterator

from hpcdeploy.components.component import NOTICE, Site, component, shared_by_hosts, template
from hpcdeploy.components.nvidia import NO_GPU
from hpcdeploy.spec import topology
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.lab import in_containers
from hpcdeploy.state.resources import File, Folder, Resource, Service

_UNIT = "nvidia-imex"
_PEERS = "/etc/nvidia-imex/nodes_config.cfg"
_DROP_INS = f"/etc/systemd/system/{_UNIT}.service.d"
_CHANNEL = "/usr/local/sbin/hpcdeploy-imex-channel"


@component("nvidia", "drivers", keys=("gpus",))
def imex(site: Site, host: Host) -> Iterator[Resource]:
    if domain := topology.domain_of(site.cluster).get(host.name):
        yield from _resources(site, domain)


@shared_by_hosts
def _resources(site: Site, domain: str) -> tuple[Resource, ...]:
    cluster = site.cluster
    peers = "".join(f"{peer}\n" for peer in topology.imex_peers(cluster, domain))
    unit = [f"# {NOTICE}", "[Unit]", "After=hpcdeploy-gpus.service", "Before=slurmd.service"]
    resources: list[Resource] = [
        Folder(name="/etc/nvidia-imex"),
        File(name=_PEERS, content=peers.encode(), needs_adopt=True),
        Folder(name=_DROP_INS),
    ]
    if not topology.slurm_gives_channels(cluster):
        unit += ["[Service]", f"ExecStartPre={_CHANNEL}"]
        script = template("imex-channel.sh")
        resources.append(File(name=_CHANNEL, content=script.encode(), mode=0o755))
    drop_in = File(name=f"{_DROP_INS}/hpcdeploy.conf", content="\n".join([*unit, ""]).encode())
    service = Service(
        name=_UNIT,
        stamp=site.stamp(_UNIT),
        inputs=(_PEERS, drop_in.name),
        # A lab's containers have a stand-in for it.
        unless="" if in_containers(cluster) else NO_GPU,
        disturbs_jobs=True,
        uses_gpus=True,
        remedy="Install nvidia-imex of the driver's version, or add `nvidia` to the file. "
        "Then look at /var/log/nvidia-imex.log.",
    )
    return (*resources, drop_in, service)
