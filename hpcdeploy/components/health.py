"""What the checks on a node are to expect of it."""

from collections.abc import Iterator
from functools import cache

from hpcdeploy import catalog
from hpcdeploy.agent.health.expected import (
    Expected,
    ExpectedFabric,
    ExpectedGpus,
    ExpectedImex,
    ExpectedMount,
    ExpectedNetwork,
    GpuModel,
    SiteCommand,
)
from hpcdeploy.spec import topology
from hpcdeploy.spec.cluster import Cluster, Host

_LOCAL_FOLDERS = ("/", "/tmp", "/var/spool")


def expected_of(cluster: Cluster, host: Host) -> Expected:
    spec = host.group.spec
    driver = cluster.spec.nvidia.driver if cluster.spec.nvidia else None
    models = tuple(entry.model for entry in spec.gpus)
    networks = {name: cluster.spec.networks[name] for name in sorted(host.addresses)}
    return Expected(
        gpus=ExpectedGpus(spec.gpu_count, driver, _models(models), spec.has_mig)
        if models
        else None,
        mounts=tuple(
            ExpectedMount(name, path)
            for path, name in sorted(cluster.mounts_of(host))
            if cluster.spec.storage[name].server != host.name
        ),
        networks=tuple(
            ExpectedNetwork(name, str(network.subnet), network.mtu)
            for name, network in networks.items()
        ),
        local_folders=(*_LOCAL_FOLDERS, *filter(None, [spec.scratch])),
        skip=tuple(sorted(name for name, override in cluster.spec.checks.items() if override.skip)),
        is_client=len(cluster.hosts) > 1 and not host.has("controller", "login", "storage"),
        fabrics=tuple(_fabrics(cluster, host)),
        site_commands=tuple(_site_commands(cluster, host)),
        imex=ExpectedImex(needs_channel=not topology.slurm_gives_channels(cluster))
        if host.name in topology.domain_of(cluster)
        else None,
    )


@cache
def _models(declared: tuple[str, ...]) -> tuple[tuple[str, GpuModel], ...]:
    """The whole catalogue, unless it has every model that the file names."""

    def described(gpu: catalog.Gpu) -> GpuModel:
        return GpuModel(gpu.lanes, gpu.nvlinks, on_board=4 if gpu.to_cpu else 8)

    known = [catalog.gpu(model) for model in declared]
    rows = {key: gpu for key, gpu in catalog.gpus().items() if gpu in known or None in known}
    if len(known) == 1 and known[0]:
        rows = {"": known[0]}
    return tuple((key, described(gpu)) for key, gpu in rows.items())


def _site_commands(cluster: Cluster, host: Host) -> list[SiteCommand]:
    own = {
        f"site.{name}": check
        for _, extra in sorted(cluster.spec.extras.items())
        if extra.checks and host.name in cluster.names(extra.nodes)
        for name, check in extra.checks.items()
    }
    return [SiteCommand(name, one.run, one.nagios, one.remedy) for name, one in own.items()]


def _fabrics(cluster: Cluster, host: Host) -> Iterator[ExpectedFabric]:
    fabrics = {name: own for name, own in cluster.spec.networks.items() if own.kind != "ethernet"}
    if not fabrics and host.group.spec.gpus:
        yield ExpectedFabric("the fabric")
    for name in sorted(fabrics.keys() & host.addresses.keys()):
        network = fabrics[name]
        yield ExpectedFabric(
            name,
            kind=network.kind,
            adapters=tuple(network.adapters or ()),
            subnet=str(network.subnet),
            gbits=round(network.speed * 8 / 1e9, 1) if network.speed else None,
            mtu=network.mtu,
            is_the_only_one=len(fabrics) == 1,
        )
