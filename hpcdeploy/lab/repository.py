"""The packages that lab hosts install.

They have no route out, so those are fetched into a folder that they see.
"""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.catalog import System
from hpcdeploy.catalog.slurm import LabRelease
from hpcdeploy.components.nvidia import driver_of
from hpcdeploy.lab import image, machine, systems
from hpcdeploy.spec.cluster import Cluster, Group
from hpcdeploy.spec.lab import in_containers, later_slurm
from hpcdeploy.spec.scheduler_folders import packages_of
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import Command, Package


def pool(tree: Path) -> Path:
    """The repository of the hosts that start from this image."""
    return tree.with_name(f"{tree.name}.apt") / "pool"


def stock(cluster: Cluster, parts: Iterable[Part], say: Callable[[str], None]) -> None:
    """Fetches what these parts install. What Debian lacks is left for the host to miss."""
    # For a site's playbook that uses Ansible's apt module.
    wanted = {name: {"python3-apt"} for name in cluster.groups}
    for part in parts:
        for resource in part.resources:
            names = [resource.name] if isinstance(resource, Package) else []
            names += resource.installs if isinstance(resource, Command) else []
            wanted[cluster.hosts[part.host].group.name].update(names)
    # Group by group, since two may want packages that exclude each other.
    for name, group in cluster.groups.items():
        assert group.system
        tree = image.image(group.system, not in_containers(cluster), say)
        with image.exclusive(group.system):
            fetch(tree, systems.debian_names(group.system, wanted[name]), say)
            _stand_in_for_the_driver(cluster, group, tree)
            if later := later_slurm(cluster, group.system):
                _fetch_slurm(tree, group.system, later, say)


def _stand_in_for_the_driver(cluster: Cluster, group: Group, tree: Path) -> None:
    """Ubuntu's driver, as empty packages."""
    nvidia, choice = cluster.spec.nvidia, driver_of(cluster, group)
    assert group.system
    if not nvidia or not choice or nvidia.repository or group.system.release[0] != "ubuntu":
        return
    version = ".".join([*nvidia.driver.split("."), "0", "0"][:3]) + "-0ubuntu1"
    for name in filter(None, (choice.modules, *choice.others, choice.manager, "nvlsm")):
        if not (pool(tree) / f"{name}_{version}_all.deb").exists():
            systems.empty_deb(name, version, pool(tree).parent / "archives")
    _index(pool(tree).parent, pool(tree))


def fetch(tree: Path, names: Collection[str], say: Callable[[str], None]) -> None:
    folder = pool(tree).parent
    listed = folder / "fetched"
    have = set(listed.read_text().split()) if listed.exists() else set()
    if not (missing := sorted(set(names) - have)):
        return
    say(f"Fetching {', '.join(missing)} for the lab")
    pool(tree).mkdir(parents=True, exist_ok=True)
    pool(tree).chmod(0o755)
    options = _updated_apt(tree, folder)
    known = set(machine.run(["apt-cache", *options, "pkgnames"], "list Debian's packages").split())
    _download(options, sorted(known.intersection(names)))
    _index(folder, pool(tree))
    listed.write_text("\n".join(sorted({*have, *missing})))


def _fetch_slurm(tree: Path, system: System, later: LabRelease, say: Callable[[str], None]) -> None:
    """Into a repository of its own, which only the labs that ask for that release use."""
    target = pool(tree) / later.folder
    if (target / "Packages").exists():
        return
    say(f"Fetching Slurm {later.name} for the lab, from Debian's {later.suite}")
    folder = pool(tree).parent / later.folder
    options = _updated_apt(tree, folder, later.suite)
    every = (name for names in packages_of(system).values() for name in names)
    names = [name for name in every if "slurm" in name]
    _download(options, [f"{name}/{later.suite}" for name in (*names, *later.libraries)])
    fetch(tree, later.kept, say)
    for name in later.kept:
        for package in folder.glob(f"archives/{name}_*"):
            package.unlink()
    if not any(folder.glob(f"archives/slurmd_{later.name}.*")):
        message = f"Debian's {later.suite} no longer has Slurm {later.name}."
        raise Failure(Problem("lab", message, "Leave `scheduler.version` out."))
    target.mkdir(exist_ok=True)
    target.chmod(0o755)
    _index(folder, target)


def _updated_apt(tree: Path, folder: Path, later_suite: str | None = None) -> list[str]:
    """The options of an apt that sees the tree's packages, and keeps its own state in `folder`."""
    for needed in ("lists/partial", "archives/partial", "empty"):
        (folder / needed).mkdir(parents=True, exist_ok=True)
    keyring = f"[signed-by={tree}/usr/share/keyrings/debian-archive-keyring.gpg]"
    built = re.findall(
        r"(?m)^deb (?:\[.*\] )?(\S+) (\S+)", (tree / "etc/apt/sources.built").read_text()
    )
    mirror, own_suite = built[0]
    built += [(mirror, later_suite)] if later_suite else []
    sources = (
        f"deb {keyring} {url} {suite} main contrib non-free non-free-firmware\n"
        for url, suite in built
    )
    (folder / "sources.list").write_text("".join(sources))
    settings = {
        "Dir::State::status": tree / "var/lib/dpkg/status",
        "Dir::State::lists": folder / "lists",
        "Dir::Cache": folder,
        "Dir::Cache::archives": folder / "archives",
        "Dir::Etc::sourcelist": folder / "sources.list",
        **dict.fromkeys(("Dir::Etc::sourceparts", "Dir::Etc::preferencesparts"), folder / "empty"),
        "APT::Sandbox::User": "root",
        "Acquire::Languages": "none",
    }
    options = [f"-o{key}={value}" for key, value in settings.items()]
    machine.run(
        ["apt-get", *options, "update", "--error-on=any"], "read Debian's lists of packages"
    )
    return [*options, f"-oAPT::Default-Release={own_suite}"] if later_suite else options


def _download(options: list[str], names: list[str]) -> None:
    download = ["install", "--yes", "--download-only", "--no-install-recommends"]
    machine.run(["apt-get", *options, *download, *names], "fetch packages for the lab")


def _index(folder: Path, target: Path) -> None:
    """Adds the new downloads to the repository `target`. Hosts may be reading it meanwhile."""
    new, index = folder / "new", target / "Packages"
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir()
    for package in folder.glob("archives/*.deb"):
        # apt would take the escape in a file's name for one in an address.
        if not (target / (name := package.name.replace("%3a", "-"))).exists():
            os.link(package, new / name)
    added = machine.run(
        ["env", "-C", str(new), "dpkg-scanpackages", "--multiversion", "."], "index the packages"
    )
    (new / "Packages").write_text((index.read_text() if index.exists() else "") + added)
    (new / "Packages").chmod(0o644)
    for file in (new / "Packages", *new.glob("*.deb")):
        file.replace(target / file.name)
