"""Apptainer and the images under the prefix, and a module for each.

Each version of an image has its own file, and its module is switched once that is whole. Running
jobs keep theirs.
"""

from collections.abc import Iterator

from hpcdeploy import catalog
from hpcdeploy.base import site_file
from hpcdeploy.components import environments
from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.envs.kit import kit
from hpcdeploy.envs.request import PLATFORMS, TOOLS, description
from hpcdeploy.images import delivery
from hpcdeploy.images.delivery import Delivery
from hpcdeploy.images.site import SiteImage
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, File, Folder, Payload, Resource


@component("images", "software")
def images(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    if TOOLS not in site.locks or not host.has("controller", "login", "compute"):
        return
    storage = cluster.storage_of(host, cluster.prefix)
    if not environments.names_on(site, host):
        yield from environments.module_folders(site, storage)
    for folder in ("bin", "tools", "images", "modulefiles/image", "activate/image"):
        yield Folder(name=f"{cluster.prefix}/{folder}", owner=None, storage=storage)
    yield from _apptainer(site, host.group.arch, storage)
    if cluster.spec.become and _restricts_namespaces(host):
        yield from _apparmor(site, host.group.arch)
    for name in delivery.names(cluster):
        if host.name in _hosts(site, name):
            yield from _image(site, name, storage)


@shared_by_hosts
def _hosts(site: Site, name: str) -> frozenset[str]:
    return frozenset(host.name for host in delivery.hosts(site.cluster, name))


@shared_by_hosts
def _delivery(site: Site, name: str) -> Delivery:
    return delivery.delivery(site.cluster, name, site.locks)


def _path(site: Site, name: str) -> str:
    return f"{site.cluster.prefix}/images/{name}/{_delivery(site, name).file.version}.sif"


@shared_by_hosts
def _tools_folder(site: Site, arch: str) -> str:
    return f"{site.cluster.prefix}/tools/{kit(site.locks[TOOLS], PLATFORMS[arch]).version}"


@shared_by_hosts
def _apptainer(site: Site, arch: str, storage: str | None) -> tuple[Resource, ...]:
    prefix, contents = site.cluster.prefix, kit(site.locks[TOOLS], PLATFORMS[arch])
    folders = {
        group.arch: _tools_folder(site, group.arch) for group in site.cluster.groups.values()
    }
    launcher = template("apptainer.sh", folders=folders, prefix=prefix).encode()
    variables = environments.module_variables(site, None, ())
    return (
        environments.installation(
            f"apptainer for {arch}", f"{prefix}/tools", contents, (), storage
        ),
        File(
            name=f"{prefix}/bin/apptainer",
            content=launcher,
            mode=0o755,
            owner=None,
            storage=storage,
        ),
        Folder(name=f"{prefix}/libexec", owner=None, storage=storage),
        *(
            File(
                name=f"{prefix}/libexec/{program}",
                content=template("fuse.sh", folders=folders, program=program).encode(),
                mode=0o755,
                owner=None,
                storage=storage,
            )
            for program in ("squashfuse_ll", "fuse-overlayfs")
        ),
        *_module(site, "apptainer", "Apptainer", variables, frozenset(site.cluster.hosts), storage),
    )


def _restricts_namespaces(host: Host) -> bool:
    system = host.group.system
    return bool(
        system and system.release[0] == "ubuntu" and catalog.version(system.release[1]) >= (23, 10)
    )


@shared_by_hosts
def _apparmor(site: Site, arch: str) -> tuple[Resource, ...]:
    """Lets this one program make user namespaces, and leaves the host's restriction on."""
    profile = f"hpcdeploy-{site.cluster.name}-{_tools_folder(site, arch).rpartition('/')[2]}"
    path = f"/etc/apparmor.d/hpcdeploy-{site.cluster.name}"
    content = template(
        "apparmor-profile", profile=profile, folder=_tools_folder(site, arch)
    ).encode()
    loaded = "/sys/kernel/security/apparmor/profiles"
    guard = (
        f"[ ! -e {loaded} ] || grep -qF '{profile} ' {loaded} || {{ echo 'not loaded'; exit 1; }}"
    )
    return (
        Folder(name="/etc/apparmor.d"),
        File(name=path, content=content),
        Command(
            name="load the AppArmor profile of Apptainer",
            guard=guard,
            script=f"apparmor_parser -r {path}",
        ),
    )


@shared_by_hosts
def _image(site: Site, name: str, storage: str | None) -> tuple[Resource, ...]:
    found, path = _delivery(site, name), _path(site, name)
    place = Command(
        name=f"place image {name}",
        guard=f"[ -s {path} ] && [ -s {path}.sha256 ] || {{ echo '{path}'; exit 1; }}",
        script=(
            f"umask 022; sum=$(sha256sum < {path}); "
            f'echo "${{sum%% *}}  {found.file.version}.sif" > {path}.sha256'
        ),
        payload=Payload(path.rpartition("/")[0], (), (), (found.file,)),
        storage=storage,
        remedy=(
            f"Check the free space under {site.cluster.prefix}, and in the home of the SSH user."
        ),
    )
    environment = found.built.request.name if found.built else None
    about = description(site.cluster, environment) if environment else f"The image {found.uri}"
    variables = environments.module_variables(site, environment, ()) | {"HPCDEPLOY_IMAGE": path}
    return place, *_module(site, f"image/{name}", about, variables, _hosts(site, name), storage)


def _module(
    site: Site,
    name: str,
    about: str,
    variables: dict[str, str],
    hosts: frozenset[str],
    storage: str | None,
) -> Iterator[File]:
    cluster = site.cluster
    users = {host.name for host in cluster.with_role("controller", "login", "compute")} & hosts
    # A bind that one host lacks would stop every container there.
    binds = sorted(
        s.path
        for s in cluster.spec.storage.values()
        if users <= {h.name for h in cluster.select(s.nodes)}
    )
    values: dict[str, object] = {
        "description": about,
        "bin": f"{cluster.prefix}/bin",
        "binds": binds,
    }
    values["variables"] = variables | {site_file.VARIABLE: f"{cluster.prefix}/{site_file.NAME}"}
    for path, source in (
        (f"modulefiles/{name}.lua", "image-module.lua"),
        (f"activate/{name}", "image-activate.sh"),
    ):
        content, private = (
            template(source, **values).encode(),
            bool(variables.keys() - {"HPCDEPLOY_IMAGE"}),
        )
        yield File(
            name=f"{cluster.prefix}/{path}",
            content=content,
            owner=None,
            storage=storage,
            private=private,
        )


def listed(site: Site) -> list[SiteImage]:
    """For the site file."""
    uris = {
        name: _delivery(site, name).uri
        for name in delivery.names(site.cluster)
        if TOOLS in site.locks
    }
    return [
        SiteImage(name=name, uri=uri.text if uri else None, file=_path(site, name))
        for name, uri in uris.items()
    ]
