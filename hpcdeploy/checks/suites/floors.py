"""The bus bandwidth that an all-reduce must reach, and what healthy hosts give. All is in GB/s."""

from collections.abc import Sequence
from dataclasses import replace

from hpcdeploy import catalog
from hpcdeploy.agent.health.result import Result
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.engine.verdicts import FLOOR_OF_PUBLISHED, SHARE_OF_PUBLISHED, short
from hpcdeploy.checks.suites import rdma
from hpcdeploy.checks.suites.bandwidth import TCP_CEILING
from hpcdeploy.spec.cluster import Cluster, Host

# Hosts with eight rails of 400 Gb/s give 370.
_HEALTHY_SHARE_OF_RAILS = 370 / 400


def _model(host: Host) -> catalog.Gpu | None:
    entries = host.group.spec.gpus
    return catalog.gpu(entries[0].model) if len(entries) == 1 else None


def within_host(host: Host) -> float | None:
    """A share of the published figure. Without one, half of NVLink's rate on a full board, and less
    with fewer peers to use the links; or a tenth of PCIe's.
    """
    if published := published_within_host(host):
        return FLOOR_OF_PUBLISHED * published
    if not (model := _model(host)):
        return None
    peers = min(host.group.spec.gpu_count - 1, 7)
    return max((model.nvlink or 0) / 2 * peers / 7, model.pcie / 10) / 1e9


def published_within_host(host: Host) -> float | None:
    model = _model(host)
    count = host.group.spec.gpu_count
    if not model or count < 4:
        return None
    return model.published.get("allreduce" if count == 8 else "allreduce4")


def rail_rates(survey: Survey, name: str) -> list[float]:
    """As its ports have negotiated them."""
    host = survey.cluster.hosts[name]
    if not host.group.spec.gpus or not survey.evidence.can_give(rdma.PORTS.name):
        return []
    return [port.gbits / 8 for port in rdma.rails_of(survey, host) if port.gbits]


def _fabric(cluster: Cluster, host: Host, negotiated: Sequence[float]) -> float:
    """What the host's rails carry together. A GPU uses one at most, or several slow ones."""
    declared = [
        network.speed / 1e9
        for network in map(cluster.spec.networks.__getitem__, host.addresses)
        if network.speed and network.kind != "ethernet"
        for _ in network.adapters or [None]
    ]
    count = host.group.spec.gpu_count
    return max(sum(sorted(rates, reverse=True)[:count]) for rates in (declared, negotiated))


def across_hosts(cluster: Cluster, host: Host, negotiated: Sequence[float] = ()) -> float:
    """Half of what the host's networks carry, as far as its GPUs can feed them."""
    spec = host.group.spec
    if not spec.gpus:
        return 0
    speeds = (cluster.spec.networks[name] for name in host.addresses)
    fastest = max((n.speed or 0 for n in speeds if n.kind == "ethernet"), default=0)
    # An unknown GPU is taken for a card in a slot.
    model = _model(host)
    slot = model.host_link if model else catalog.pcie_bandwidth(3)
    fed = (within_host(host) or slot / 10e9) if spec.gpu_count > 1 else slot / 4e9
    return max(
        min(_fabric(cluster, host, negotiated) / 2, fed), min(fastest / 1e9, TCP_CEILING) / 2
    )


def against_published(survey: Survey, result: Result) -> Result:
    """Makes a warning of a pass that is well below what such hosts give."""
    if result.status != "pass" or not isinstance(result.measured, int | float):
        return result
    host = survey.cluster.hosts[result.hosts[0]]
    fabric = _fabric(survey.cluster, host, rail_rates(survey, host.name))
    healthy = min(published_within_host(host) or 0, fabric * _HEALTHY_SHARE_OF_RAILS)
    if result.measured >= SHARE_OF_PUBLISHED * healthy:
        return result
    return replace(
        result,
        status="warn",
        message=f"{result.message} Healthy hosts of this kind give {short(healthy):g}.",
        expected=short(SHARE_OF_PUBLISHED * healthy),
        remedy="Look at `nccl.transport`, and at the switches' routing and oversubscription.",
    )
