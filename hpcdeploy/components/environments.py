"""Locked environments under the prefix, with a module and an activation script for each.

Each version has its own folder, named after its packages. The module is switched to a new one only
after its smoke test has passed, and running jobs keep the one that they started with.
"""

import json
from collections.abc import Iterator, Sequence

from hpcdeploy.agent import install_environment
from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.envs import request, smoke
from hpcdeploy.envs.kit import Kit, kit
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.traffic import cluster_variables
from hpcdeploy.state.resources import Command, File, Folder, Payload, Resource


@component("environments", "software")
def environments(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    if not (names := names_on(site, host)):
        return
    storage = cluster.storage_of(host, cluster.prefix)
    yield Folder(name=f"{cluster.prefix}/envs", owner=None, storage=storage)
    yield from module_folders(site, storage)
    for name in names:
        yield from _environment(site, name, request.PLATFORMS[host.group.arch], storage)


def names_on(site: Site, host: Host) -> list[str]:
    """The environments that are installed on a host."""
    declared = sorted(site.cluster.spec.environments) if host.manages("environments") else []
    return [name for name in declared if name in site.locks and host.name in _hosts(site, name)]


@shared_by_hosts
def _hosts(site: Site, name: str) -> frozenset[str]:
    return frozenset(host.name for host in site.cluster.environment_hosts(name))


@shared_by_hosts
def module_folders(site: Site, storage: str | None) -> tuple[Resource, ...]:
    cluster = site.cluster
    folders = [
        Folder(name=f"{cluster.prefix}/{f}", owner=None, storage=storage)
        for f in ("modulefiles", "activate")
    ]
    # Named to be read after Lmod's own file, which sets MODULEPATH.
    content = template("module-path.sh", prefix=cluster.prefix).encode()
    search_path = File(name=f"/etc/profile.d/zz-hpcdeploy-{cluster.name}.sh", content=content)
    return (*folders, *([search_path] if cluster.spec.become else []))


def unchanged(name: str, folder: str, count: int = 0) -> str:
    """A guard: the environment is there, with the packages and files that it was installed with."""
    return template(
        "environment-guard.sh",
        name=name,
        folder=folder,
        count=count,
        marker=install_environment.MARKER,
        contents=install_environment.CONTENTS,
        listing=install_environment.LIST_CONTENTS,
        missing=install_environment.LIST_MISSING,
        consequence=GuardAnswer(consequences=("",)).printed(),
    )


def installation(
    name: str, parent: str, contents: Kit, tests: Sequence[str], storage: str | None
) -> Command:
    """Installs into a folder below `parent` that is named after the packages."""
    folder, staging = f"{parent}/{contents.version}", f"{parent}/.{contents.version}"
    files = tuple((file, text.encode()) for file, text in contents.host_files(tests).items())
    guard = unchanged(name, folder, len(contents.packages))
    install = f"python3 -I {staging}/install.py {folder}"
    return Command(
        name=f"install {name}",
        guard=guard,
        script=f"{install} || (\n{guard})",
        payload=Payload(staging, files, contents.downloads, spares=f"{install} --reuse"),
        storage=storage,
        remedy=f"If a smoke test failed, change the packages of {name} and lock again. "
        f"If a file could not be written, check the free space under {parent}.",
    )


def module_variables(site: Site, name: str | None, packages: Sequence[str]) -> dict[str, str]:
    """What a module sets, for the environment of that name or for none."""
    cluster = site.cluster
    # A variable that a node group sets is left to the host, which knows its group.
    by_group = {variable for group in cluster.groups.values() for variable in group.spec.variables}
    shared = request.default_variables(packages) | cluster_variables(cluster)
    own = request.own_variables(cluster, name) if name else {}
    return {key: value for key, value in shared.items() if key not in by_group} | own


@shared_by_hosts
def _environment(site: Site, name: str, platform: str, storage: str | None) -> tuple[Resource, ...]:
    cluster, contents = site.cluster, kit(site.locks[name], platform)
    parent = f"{cluster.prefix}/envs/{name}"
    values = {
        "folder": f"{parent}/{contents.version}",
        "version": contents.version,
        "description": request.description(cluster, name),
        "variables": module_variables(site, name, [entry.name for entry in contents.conda]),
    }

    def entry_point(path: str, template_name: str) -> File:
        content = template(template_name, **values).encode()
        private = bool(request.own_variables(cluster, name) or cluster.spec.variables)
        return File(
            name=f"{cluster.prefix}/{path}",
            content=content,
            owner=None,
            storage=storage,
            private=private,
        )

    install = installation(name, parent, contents, smoke.programs(cluster, name), storage)
    return (
        install,
        entry_point(f"modulefiles/{name}.lua", "module.lua"),
        entry_point(f"activate/{name}", "activate.sh"),
        _published(cluster.prefix, name, contents.version, storage),
        *(
            _kernel(site, name, storage)
            if "ipykernel" in (e.name for e in contents.packages)
            else ()
        ),
    )


def _published(prefix: str, name: str, version: str, storage: str | None) -> Command:
    """A module and a script for this very version, which outlast it, and the link `current`."""
    link = f"{prefix}/envs/{name}/current"
    copies = [
        (f"{prefix}/{path}{suffix}", f"{prefix}/{path}-{version}{suffix}")
        for path, suffix in ((f"modulefiles/{name}", ".lua"), (f"activate/{name}", ""))
    ]
    tests = [f'[ "$(readlink {link})" = {version} ]', *(f"[ -e {new} ]" for _, new in copies)]
    steps = [f"cp -p {old} {new}" for old, new in copies]
    return Command(
        name=f"publish {name}",
        guard=f"{' && '.join(tests)} || ! echo 'as {name}-{version}'",
        script="\n".join([*steps, f"ln -sfn {version} {link}.new", f"mv -T {link}.new {link}"]),
        storage=storage,
    )


def _kernel(site: Site, name: str, storage: str | None) -> tuple[Resource, ...]:
    prefix = site.cluster.prefix
    folder = f"{prefix}/share/jupyter/kernels/{name}"
    start = f'. {prefix}/activate/{name} && exec python -m ipykernel_launcher -f "$0"'
    kernel = {
        "display_name": name,
        "language": "python",
        "argv": ["sh", "-c", start, "{connection_file}"],
    }
    return (
        Folder(name=folder, owner=None, storage=storage),
        File(
            name=f"{folder}/kernel.json",
            content=json.dumps(kernel).encode(),
            owner=None,
            storage=storage,
        ),
    )
