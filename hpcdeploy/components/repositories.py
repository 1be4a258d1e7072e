"""Where apt and dnf get their packages."""

from collections.abc import Iterator

from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.components.component import (
    NOTICE,
    Site,
    component,
    ini,
    shared_by_hosts,
    system_of,
    template,
)
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models.system import Packages, Repository
from hpcdeploy.spec.scheduler_folders import never_restarted
from hpcdeploy.state.resources import Block, Command, File, Folder, Resource


@component("base")
def repositories(site: Site, host: Host) -> Iterator[Resource]:
    cluster, system = site.cluster, system_of(host)
    given = cluster.spec.packages or Packages.model_construct()
    names = tuple(name for name in sorted(given.repositories) if host.name in _hosts(site, name))
    # A lab's hosts reach none of them, unless the file is written for the lab.
    if cluster.connection == cluster.spec.connection:
        yield from _settings(site, system.installer, names)
    if system.installer == "dnf" and not given.exclusive:
        yield _dnf_repository("CRB", "Enable the repository of build tools, CodeReady Builder.")
        if "epel" not in names:
            remedy = (
                "Install the epel-release package from EPEL's own site, "
                "or declare a repository `epel` under `packages.repositories`."
            )
            yield _dnf_repository("EPEL", remedy, rhel=system.release[0] == "rhel")


def _dnf_repository(name: str, remedy: str, **values: bool) -> Command:
    refused = GuardAnswer(refused=True).printed()
    guard, script = (
        template(f"{name.lower()}.sh", write=write, refused=refused, **values)
        for write in (False, True)
    )
    return Command(name=name, guard=guard, script=script, adds_repositories=True, remedy=remedy)


@component("base")
def needrestart(site: Site, host: Host) -> Iterator[Resource]:
    """After unattended upgrades, Ubuntu restarts whatever uses a library that changed."""
    if system_of(host).release[0] == "ubuntu":
        spared = "|".join([*never_restarted(), "nvidia-", "opensm", "hpcdeploy-"])
        text = f"# {NOTICE}\n$nrconf{{override_rc}}{{qr(^({spared}))}} = 0;\n"
        yield Folder(name="/etc/needrestart/conf.d")
        yield File(name="/etc/needrestart/conf.d/hpcdeploy.conf", content=text.encode())


@shared_by_hosts
def _hosts(site: Site, name: str) -> frozenset[str]:
    assert site.cluster.spec.packages
    return site.cluster.names(site.cluster.spec.packages.repositories[name].nodes)


def sources_folder(site: Site, installer: str) -> str:
    """Exclusive repositories get a folder of their own, so that the host's files stay as they are."""
    given, cluster = site.cluster.spec.packages, site.cluster
    exclusive = given and given.exclusive and cluster.connection == cluster.spec.connection
    if installer == "apt":
        return "/etc/apt/hpcdeploy.list.d" if exclusive else "/etc/apt/sources.list.d"
    return "/etc/dnf/hpcdeploy.repos.d" if exclusive else "/etc/yum.repos.d"


@shared_by_hosts
def _settings(site: Site, installer: str, names: tuple[str, ...]) -> tuple[Resource, ...]:
    if not (given := site.cluster.spec.packages):
        return ()
    folder = sources_folder(site, installer)
    made: list[Resource] = [Folder(name=folder)]
    for name in names:
        repository, key = given.repositories[name], None
        if repository.key:
            content = site.cluster.local_path(repository.key).read_bytes()
            # apt tells a key's form by its file's name.
            suffix = "asc" if b"-----BEGIN PGP" in content else "gpg"
            key = f"{'/usr/share/keyrings' if installer == 'apt' else '/etc/pki/rpm-gpg'}/hpcdeploy-{name}.{suffix}"
            made.append(File(name=key, content=content, private=True))
        made.append(
            source(
                site,
                installer,
                name,
                repository,
                key and (("file://" if installer == "dnf" else "") + key),
            )
        )
    if installer == "dnf":
        lines = ([f"proxy={given.proxy}"] if given.proxy else []) + (
            [f"reposdir={folder}"] if given.exclusive else []
        )
        return (*made, *([Block(name="/etc/dnf/dnf.conf", text="\n".join(lines))] if lines else []))
    keys = (
        dict.fromkeys(("Acquire::http::Proxy", "Acquire::https::Proxy"), given.proxy)
        if given.proxy
        else {}
    )
    keys |= (
        {"Dir::Etc::SourceList": "/dev/null", "Dir::Etc::SourceParts": folder}
        if given.exclusive
        else {}
    )
    content = "".join(
        [f"// {NOTICE}\n", *(f'{key} "{value}";\n' for key, value in keys.items())]
    ).encode()
    return (
        *made,
        *([File(name="/etc/apt/apt.conf.d/90hpcdeploy", content=content)] if keys else []),
    )


def source(site: Site, installer: str, name: str, repository: Repository, key: str | None) -> File:
    stem = f"{sources_folder(site, installer)}/hpcdeploy-{name}"
    if installer == "dnf":
        keys = {
            "name": name,
            "baseurl": repository.url,
            "gpgcheck": int(repository.signed),
            "gpgkey": key,
        }
        return File(name=f"{stem}.repo", content=ini({f"hpcdeploy-{name}": keys}))
    fields = {
        "Types": "deb",
        "URIs": repository.url,
        "Suites": " ".join(repository.suites) or "./",
        "Components": " ".join(repository.components) if repository.suites else None,
        "Signed-By": key,
        "Trusted": None if repository.signed else "yes",
    }
    lines = [f"# {NOTICE}", *(f"{field}: {value}" for field, value in fields.items() if value), ""]
    return File(name=f"{stem}.sources", content="\n".join(lines).encode())
