"""Makes a Debian tree stand in for Ubuntu or EL.

An EL host runs the real dnf and rpm. Each of its packages has EL's name, and unpacks Debian's
programs when it is installed. An Ubuntu host has the services that Ubuntu's installer adds.
"""

import shlex
import tempfile
from collections.abc import Iterable
from pathlib import Path

import jinja2

from hpcdeploy import catalog
from hpcdeploy.catalog import System
from hpcdeploy.lab import machine
from hpcdeploy.lab.wiring import Wiring
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.scheduler_folders import packages_of

_PREINSTALLED = {
    "ubuntu": ["cloud-init", "netplan.io", "needrestart", "unattended-upgrades"],
    "el": [
        "dnf",
        "dnf-plugins-core",
        "rpm",
        "createrepo-c",
        "network-manager",
        "firewalld",
        "netbase",
    ],
}
_IN_EPEL = ("slurm", "Lmod", "node-exporter", "prometheus", "alertmanager")


def _family(system: System) -> str:
    return "el" if system.installer == "dnf" else system.release[0]


def preinstalled(system: System) -> list[str]:
    return _PREINSTALLED.get(_family(system), [])


def _counterparts(system: System) -> dict[str, list[str]]:
    """For each of the system's packages, those of Debian with the same purpose."""
    base = catalog.systems()[system.lab_base]
    found: dict[str, list[str]] = {}
    for purpose, names in packages_of(system).items():
        for name in names:
            found.setdefault(name, []).extend(packages_of(base)[purpose])
    return found


def debian_names(system: System, names: Iterable[str]) -> set[str]:
    counterparts = _counterparts(system)
    return {own for name in names for own in counterparts.get(name, [name])}


def script(system: System, vm: bool) -> str:
    """Runs inside the new tree. It is empty for Debian."""
    if _family(system) == "debian":
        return ""
    packages = _counterparts(system)
    packages["python3-dnf-plugin-versionlock"] = []
    text = Path(__file__).with_name("standins").joinpath(f"{_family(system)}.sh.j2").read_text()
    template = jinja2.Environment(trim_blocks=True).from_string(text)
    return template.render(system=system, vm=vm, packages=packages, in_epel=_IN_EPEL)


def files(host: Host, wiring: Wiring, image: Path) -> dict[str, str]:
    """What an installer leaves for the network of a host that is a container."""
    assert host.group.system
    addresses = {
        link.interface: (f"{link.address}/{link.bridge.subnet.prefixlen}", link.address.version)
        for link in wiring.links(host)
        if link.preset
    }
    if _family(host.group.system) == "el":
        return {
            f"etc/NetworkManager/system-connections/{name}.nmconnection": (
                f"[connection]\nid={name}\ntype=ethernet\ninterface-name={name}\n"
                f"[ipv{version}]\nmethod=manual\naddress1={address}\n"
                f"[ipv{6 if version == 4 else 4}]\nmethod=disabled"
            )
            for name, (address, version) in addresses.items()
        }
    if _family(host.group.system) == "ubuntu":
        links = (f"{name}: {{addresses: ['{own[0]}']}}" for name, own in addresses.items())
        template = "etc/cloud/templates/hosts.debian.tmpl"
        # No name server knows the hosts that the file gives no address.
        names = "\n".join(f"{address} {name}" for name, address in wiring.unaddressed.items())
        return {
            "etc/netplan/50-cloud-init.yaml": (
                f"network: {{version: 2, ethernets: {{{', '.join(links)}}}}}"
            ),
            "var/lib/cloud/seed/nocloud/meta-data": (
                f"instance-id: lab\nlocal-hostname: '{host.name}'"
            ),
            template: (image / template).read_text() + names,
        }
    return {}


def empty_deb(name: str, version: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        control = Path(scratch, "DEBIAN/control")
        control.parent.mkdir()
        control.write_text(
            f"Package: {name}\nVersion: {version}\nArchitecture: all\n"
            "Maintainer: lab\nDescription: a stand-in\n"
        )
        machine.run(["dpkg-deb", "--build", scratch, str(folder)], f"make {shlex.quote(name)}")
