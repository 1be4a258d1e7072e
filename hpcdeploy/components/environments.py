"""Locked environments under the prefix, with a module and an activation script for each.

Each version has its own folder, named after its packages. The module is switched to a new one only after its smoke
test has passed, and running jobs keep the one that they started with.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from hpcdeploy.catalog import recipes
from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.envs import host_install, smoke
from hpcdeploy.envs.lockfile import INSTALLER
from hpcdeploy.envs.request import PLATFORMS
from hpcdeploy.envs.solve import install_order
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, File, Folder, Payload, Resource

# conda-forge's PMIx has no munge plugin, and warns in every job that Slurm's offers one.
_DEFAULTS_BY_PACKAGE = {"libpmix": {"PMIX_MCA_psec": "native"}}


@component("environments", "software")
def environments(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    names = [name for name in sorted(site.locks) if host.name in _hosts(site, name)]
    if not names:
        return
    storage = cluster.storage_of(host, cluster.prefix)
    for folder in ("envs", "modulefiles", "activate"):
        yield Folder(name=f"{cluster.prefix}/{folder}", owner=None, storage=storage)
    for name in names:
        yield from _environment(site, name, PLATFORMS[host.group.arch], storage)
    if cluster.spec.become:
        yield _module_path(site)


@shared_by_hosts
def _hosts(site: Site, name: str) -> frozenset[str]:
    return frozenset(host.name for host in site.cluster.environment_hosts(name))


@shared_by_hosts
def _module_path(site: Site) -> File:
    # Named to be read after Lmod's own file, which sets MODULEPATH.
    content = template("module-path.sh", prefix=site.cluster.prefix).encode()
    return File(name=f"/etc/profile.d/zz-hpcdeploy-{site.cluster.name}.sh", content=content)


@shared_by_hosts
def _environment(site: Site, name: str, platform: str, storage: str | None) -> tuple[Resource, ...]:
    cluster, lock = site.cluster, site.locks[name]
    env, locked = cluster.spec.environments[name], install_order(lock.packages(platform))
    version = hashlib.sha256("".join(sorted(entry.hash.sha256 for entry in locked)).encode()).hexdigest()[:12]
    folder, staging = f"{cluster.prefix}/envs/{name}/{version}", f"{cluster.prefix}/envs/{name}/.{version}"

    installer = next(entry for entry in lock.packages(platform, INSTALLER) if entry.name == "micromamba").download
    downloads = (installer, *(entry.download for entry in locked))
    tests = {f"smoke_{index}.py": source for index, source in enumerate(smoke.programs(cluster, name))}
    manifest = {
        "installer": installer.name,
        "packages": [download.name for download in downloads[1:]],
        "sha256": {download.name: download.sha256 for download in downloads},
        # On the CPU: the host that writes a shared prefix may have no GPU. `validate` uses the GPUs.
        "smoke": [[test, "cpu"] for test in tests],
    }
    files = {
        "install.py": Path(host_install.__file__).read_text("utf-8"),
        "manifest.json": json.dumps(manifest, indent=1) + "\n",
        **tests,
    }

    # A variable that a node group sets is left to the host, which knows its group.
    by_group = {variable for group in cluster.groups.values() for variable in group.spec.variables}
    variables = {k: v for entry in locked for k, v in _DEFAULTS_BY_PACKAGE.get(entry.name, {}).items()}
    variables = {k: v for k, v in (variables | cluster.spec.variables).items() if k not in by_group} | env.variables
    description = recipes.recipe(env.recipe).description if env.recipe else f"The {name} environment"
    values = {"folder": folder, "version": version, "description": description, "variables": variables}

    def entry_point(path: str, template_name: str) -> File:
        content = template(template_name, **values).encode()
        private = bool(env.variables or cluster.spec.variables)
        return File(name=f"{cluster.prefix}/{path}", content=content, owner=None, storage=storage, private=private)

    installed = f"[ -e {folder}/{host_install.MARKER} ]"
    install = Command(
        name=f"install {name}",
        guard=f"{installed} || {{ echo '{len(locked)} packages into {folder}'; exit 1; }}",
        script=f"python3 -I {staging}/install.py {folder} || {installed}",
        payload=Payload(staging, tuple((file, text.encode()) for file, text in files.items()), downloads),
        storage=storage,
        remedy=f"Check the free space under {cluster.prefix}, and the packages of environments.{name}.",
    )
    return install, entry_point(f"modulefiles/{name}.lua", "module.lua"), entry_point(f"activate/{name}", "activate.sh")
