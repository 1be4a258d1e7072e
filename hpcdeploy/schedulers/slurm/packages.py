"""Which Slurm a host gets. One that the site has put there itself is used as it is."""

from collections.abc import Iterator

from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.catalog import System
from hpcdeploy.components.component import Site, system_of, template
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.scheduler_folders import packages_of
from hpcdeploy.state.resources import Command, Package

# What `{part}` stands for, where that is not the purpose itself. An RPM of the client has no part.
_PARTS = {
    "apt": {"slurm-client": "client", "slurm-pam": "libpam-slurm-adopt"},
    "dnf": {"slurm-client": "", "slurm-pam": "pam_slurm"},
}
_REMEDY = (
    "Give the host the repository with your Slurm under `packages.repositories`, "
    "and name its packages in `scheduler.packages`."
)


def _names(cluster: Cluster, system: System, purpose: str) -> list[str]:
    assert cluster.spec.scheduler
    if not (pattern := cluster.spec.scheduler.packages):
        return packages_of(system)[purpose]
    part = _PARTS[system.installer].get(purpose, purpose)
    return [pattern.replace("{part}", part).replace("--", "-").strip("-")]


def is_the_sites(cluster: Cluster, system: System) -> str:
    """A condition: the host has a Slurm, and not from the packages that we would install."""
    name = client(cluster, system)
    installed = {
        "apt": f"[ -e /var/lib/dpkg/info/{name}.list ] && dpkg -L {name} | grep -q /bin/",
        "dnf": f"rpm -q {name}",
    }[system.installer]
    return (
        f"{{ ! {{ {installed}; }} && {{ command -v scontrol || systemctl is-active slurmd slurmctld; }}; }}"
        " >/dev/null 2>&1"
    )


def client(cluster: Cluster, system: System) -> str:
    """The package of Slurm's commands."""
    return _names(cluster, system, "slurm-client")[0]


def packages(site: Site, host: Host, *purposes: str) -> Iterator[Package]:
    cluster, system = site.cluster, system_of(host)
    assert cluster.spec.scheduler
    for purpose in purposes:
        for name in _names(cluster, system, purpose):
            yield Package(
                name=name,
                installer=system.installer,
                unless=is_the_sites(cluster, system),
                lowest=(cluster.spec.scheduler.version or "") if "slurm" in name else "",
                expected="" if cluster.spec.scheduler.packages else system.slurm,
                # Without settings, slurmd 24.11 holds up its package until systemd gives up on it.
                stays_stopped=True,
                remedy=_REMEDY,
            )


def usable(site: Site, host: Host, daemons: list[str]) -> Command:
    """Refuses a Slurm of the site's that would not run on what hpcdeploy writes."""
    cluster = site.cluster
    assert cluster.spec.scheduler
    check = template(
        "own-slurm.sh",
        is_the_sites=is_the_sites(cluster, system_of(host)),
        is_named=bool(cluster.spec.scheduler.version),
        refused=GuardAnswer(refused=True).printed(),
        programs=["scontrol", *daemons],
        release=conf.release(cluster, host.group),
        needs_pmix=host.has("compute") and conf.setting(cluster, "MpiDefault").startswith("pmix"),
    )
    remedy = "Do what it says, or leave `scheduler` out of `manage`."
    return Command(name="the site's own Slurm", guard=check, script=check, remedy=remedy)
