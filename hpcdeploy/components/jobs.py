"""What users need to run jobs: the site file, the commands that read it, and the recipes' examples."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

from hpcdeploy import catalog
from hpcdeploy.agent.jobs import site as job_site
from hpcdeploy.agent.jobs.rank_function import TRACEABLE
from hpcdeploy.agent.jobs.site import Alike, Partition, Software
from hpcdeploy.base import hostlist
from hpcdeploy.base.site_file import NAME, SYSTEM_COPY
from hpcdeploy.components import environments, images
from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.components.py_spy import py_spy
from hpcdeploy.envs.examples import examples
from hpcdeploy.envs.kernels import dotted
from hpcdeploy.envs.request import TOOLS
from hpcdeploy.images import delivery
from hpcdeploy.images.site import SiteFile, registry
from hpcdeploy.remote.packer import pack
from hpcdeploy.spec.cluster import Cluster, Group, Host, groups_of
from hpcdeploy.spec.models.hosts import Cpus
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.spec.traffic import fastest_network
from hpcdeploy.spec.values import UNLIMITED
from hpcdeploy.state.resources import File, Folder, Resource

# After /usr/local/bin and any virtual environment on the PATH, so that a full hpcdeploy comes
# first.
_ON_PATH = "/usr/bin/hpcdeploy"
_Capabilities = tuple[tuple[str, str], ...]
_MATTER = {"mpich", "openmpi", "optuna", "tensorflow"}


@component("environments", "software", keys=("environments", "scheduler", "roles"))
def jobs(site: Site, host: Host) -> Iterator[Resource]:
    if _with_environments(site, host):
        yield from _for_users(site, host)
        yield from py_spy(site, host)
    elif _only_for_own_environments(site, host):
        yield from _for_users(site, host)


@component("images", "software")
def image_jobs(site: Site, host: Host) -> Iterator[Resource]:
    """The same, where only images may be changed."""
    if TOOLS in site.locks and not _with_environments(site, host):
        yield from _for_users(site, host)


def _with_environments(site: Site, host: Host) -> bool:
    return host.manages("environments") and any(
        name in site.locks for name in site.cluster.spec.environments
    )


def _only_for_own_environments(site: Site, host: Host) -> bool:
    has_images = TOOLS in site.locks and host.manages("images")
    return not (site.cluster.spec.environments or has_images) and _takes_jobs(site)


@shared_by_hosts
def _takes_jobs(site: Site) -> bool:
    cluster = site.cluster
    return bool(cluster.with_role("compute") and (cluster.queue or cluster.with_role("login")))


def _for_users(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    if not host.has("controller", "login", "compute"):
        return
    storage = cluster.storage_of(host, cluster.prefix)
    if TOOLS not in site.locks or not host.manages("images"):
        yield Folder(name=f"{cluster.prefix}/bin", owner=None, storage=storage)
    yield from _in_prefix(site, storage)
    # The jobs' part names every node. On a compute host it would change with each new one, and
    # nobody submits there.
    submits = host.has("controller", "login") or not _has_submit_hosts(site)
    if not submits and TOOLS not in site.locks:
        return
    own = _site_file(site, submits or bool(storage))
    yield replace(own, name=f"{cluster.prefix}/{NAME}", owner=None, storage=storage)
    if cluster.spec.become:
        yield Folder(name=SYSTEM_COPY.rpartition("/")[0])
        yield _site_file(site, submits)
    if cluster.spec.become and submits:
        launcher = template("hpcdeploy.sh", prefix=cluster.prefix).encode()
        yield File(name=_ON_PATH, content=launcher, mode=0o755, needs_adopt=True)


@shared_by_hosts
def _has_submit_hosts(site: Site) -> bool:
    return bool(site.cluster.with_role("controller", "login"))


@shared_by_hosts
def _in_prefix(site: Site, storage: str | None) -> tuple[Resource, ...]:
    prefix = site.cluster.prefix
    start = f"if __name__ == '__main__':\n    sys.exit(main({prefix!r}, sys.argv[1:]))"
    packed = pack("hpcdeploy.agent.users.main", "hpcdeploy.agent.users.functions")
    module = template("hpcdeploy.py", program=f"{prefix}/bin/hpcdeploy")
    program = f"{template('system-python.sh')}{packed}{start}\n"
    # Private only to keep them out of a plan's diffs.
    file = partial(File, owner=None, storage=storage, private=True)
    found = {
        path.name: path
        for name in sorted(site.cluster.spec.environments)
        for path in examples(site.cluster, name)
    }
    return (
        file(name=f"{prefix}/bin/hpcdeploy", content=program.encode(), mode=0o755),
        Folder(name=f"{prefix}/python", owner=None, storage=storage),
        file(name=f"{prefix}/python/hpcdeploy.py", content=module.encode()),
        Folder(name=f"{prefix}/{TRACEABLE}", owner=None, storage=storage),
        file(
            name=f"{prefix}/{TRACEABLE}/sitecustomize.py",
            content=template("sitecustomize.py").encode(),
        ),
        *([Folder(name=f"{prefix}/examples", owner=None, storage=storage)] if found else []),
        *(
            file(name=f"{prefix}/examples/{name}", content=path.read_bytes())
            for name, path in found.items()
        ),
    )


@shared_by_hosts
def _site_file(site: Site, with_jobs: bool) -> File:
    cluster = site.cluster
    described = SiteFile(
        format=1,
        cluster=cluster.name,
        apptainer=f"{cluster.prefix}/bin/apptainer",
        registry=registry(cluster),
        images=images.listed(site),
        jobs=asdict(describe(site)) if with_jobs else None,
    )
    follows = with_jobs and _manages_scheduler(cluster)
    return File(name=SYSTEM_COPY, content=described.text().encode(), follows_scheduler=follows)


def _manages_scheduler(cluster: Cluster) -> bool:
    return bool(cluster.queue and cluster.controller and cluster.controller.manages("scheduler"))


def describe(site: Site) -> job_site.JobSite:
    cluster = site.cluster
    compute = cluster.with_role("compute")
    managed = _manages_scheduler(cluster)
    queues = {name: cluster.partition_hosts(name) for name in cluster.partitions} or {
        "all": compute
    }
    partitions = [
        Partition(
            name,
            name == cluster.default_partition,
            _longest(cluster, name),
            _subnet(cluster, hosts),
            _alike(cluster, hosts, managed),
        )
        for name, hosts in queues.items()
    ]
    unnamed = {
        h.name: str(h.ssh_address)
        for h in compute
        if not cluster.queue and h.ssh_address and not h.manages("base")
    }
    return job_site.JobSite(
        cluster.name,
        cluster.prefix,
        cluster.scheduler,
        managed,
        partitions,
        list(_software(site)),
        sorted(store.path for store in cluster.spec.storage.values())
        if len(cluster.hosts) > 1
        else [],
        any(group.spec.variables for group in cluster.groups.values()),
        {host.name: "localhost" for host in compute} if cluster.connection == "local" else unnamed,
        _folded([host for host in compute if TOOLS in site.locks and host.manages("images")]),
        list(_channels(cluster)),
    )


def _channels(cluster: Cluster) -> Iterator[str]:
    """As URLs. A path is left out, since it is one on the admin's machine."""
    from rattler import Channel
    from rattler.exceptions import InvalidChannelError

    for name in cluster.spec.software.channels:
        if not name.startswith(("/", ".", "~")):
            with contextlib.suppress(InvalidChannelError):
                yield Channel(name).base_url.rstrip("/")


def _folded(hosts: list[Host]) -> str:
    return ",".join(hostlist.compact(host.name for host in hosts))


def _longest(cluster: Cluster, name: str) -> int | None:
    """None too where a native key may overrule it."""
    partition = cluster.partitions.get(name)
    native = {"maxtime", "qos", "h_rt", "resources_max.walltime"}
    if (
        not partition
        or partition.max_time == UNLIMITED
        or native & set(map(str.lower, partition.settings))
    ):
        return None
    return partition.max_time


def _subnet(cluster: Cluster, hosts: list[Host]) -> str | None:
    name = fastest_network(cluster, hosts)
    return str(cluster.spec.networks[name].subnet) if name else None


def _alike(cluster: Cluster, hosts: list[Host], managed: bool) -> list[Alike]:
    hardware = {
        group: (*_hardware(cluster, group, managed), _capabilities(group))
        for group in groups_of(hosts)
    }
    kinds: dict[tuple[int | None, int, int | None, _Capabilities], list[Host]] = {}
    for host in hosts:
        kinds.setdefault(hardware[host.group], []).append(host)
    return [Alike(_folded(own), *kind) for kind, own in kinds.items()]


def _capabilities(group: Group) -> _Capabilities:
    known = filter(None, (catalog.gpu(entry.model) for entry in group.spec.gpus))
    return tuple((gpu.name, dotted(gpu.capability)) for gpu in known if gpu.capability)


def _hardware(cluster: Cluster, group: Group, managed: bool) -> tuple[int | None, int, int | None]:
    spec = group.spec
    cpus = setup_of(cluster).cpus_for_jobs(group)
    threads = spec.cpus.threads if isinstance(spec.cpus, Cpus) else 1
    gpus = sum(entry.count * (len(entry.mig) or 1) for entry in spec.gpus)
    # Someone else's scheduler may have GPUs that the file leaves out, and a native key may give
    # them.
    unknown = "gres" in map(str.lower, spec.settings) or not (gpus or managed or not cluster.queue)
    return cpus, threads, None if unknown else gpus


def _software(site: Site) -> Iterator[Software]:
    cluster = site.cluster

    def packages(environment: str) -> list[str]:
        # With PyPI's tensorflow-cpu.
        return sorted(
            {entry.name.removesuffix("-cpu") for entry in site.locks[environment].package} & _MATTER
        )

    for name in sorted(cluster.spec.environments):
        if hosts := [
            host
            for host in cluster.environment_hosts(name)
            if name in environments.names_on(site, host)
        ]:
            yield Software(name, False, _folded(hosts), packages(name))
    for image in images.listed(site):
        assert cluster.spec.images
        built, hosts = (
            cluster.spec.images.build.get(image.name),
            delivery.hosts(cluster, image.name),
        )
        yield Software(
            image.name, True, _folded(hosts), packages(built.environment) if built else None
        )
