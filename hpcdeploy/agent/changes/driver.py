"""Installs NVIDIA's driver as one family of packages with one version, and holds it there."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hpcdeploy.agent.changes.steps import PATIENTLY, Refused, Step, output, text_of

# Toolkits and helpers have such names too, but not a driver's version.
_FAMILY, _VERSION = (
    re.compile(r"nvidia|^libcuda|^cuda-drivers|^libnvcuvid|^libnvsdm"),
    re.compile(r"[0-9]{3}\.[0-9.]+"),
)
_CORE = re.compile(r"dkms|kmod|^libnvidia-(ml|compute)|^nvidia-driver|^linux-modules")
_APT_INSTALL = (
    "DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends --allow-downgrades "
    "--allow-change-held-packages -o DPkg::Lock::Timeout=300 -o Dpkg::Options::=--force-confold"
)
_NON_FREE = """\
if ! apt-cache policy {package} | grep -q 'Candidate: [0-9]'; then
  apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) contrib non-free' 'Origin: Debian' 'Component: main' |
    sort -u > /run/hpcdeploy-non-free
  apt-get indextargets --format '$(COMPONENT)' | grep -qx non-free-firmware ||
    sed -i 's/$/ non-free-firmware/' /run/hpcdeploy-non-free
  install -m 644 /run/hpcdeploy-non-free {file}
  patiently apt-get update -q
fi"""

_NO_STUB = """\
if {install} --simulate {names} | grep -o '^Inst nvidia-dkms-[0-9][0-9]*' | grep -v -e -{branch} >&2
then echo 'The packages of driver {branch} now install that other branch.' >&2; exit 1; fi"""


class Driver(NamedTuple):
    installer: str
    # A branch, or a whole version.
    version: str
    modules: str
    rival: str
    others: tuple[str, ...]
    # A script that prints the kernel's packages which DKMS needs.
    headers: str
    manager: str | None
    # dnf's module stream.
    stream: str | None = None
    # On Debian: the file of sources in which to add contrib and non-free.
    non_free: str | None = None


def _installed(installer: str) -> dict[str, tuple[str, bool]]:
    """Each package's version, without epoch and revision, and whether it is held."""
    if installer == "apt":
        rows = output(
            "dpkg-query", "-Wf", "${Package} ${Version} ${db:Status-Abbrev}\n"
        ).splitlines()
        found = {
            name: (version, state[0] == "h")
            for name, version, state in map(_three, rows)
            if state[1:2] == "i"
        }
    else:
        locked = text_of("/etc/dnf/plugins/versionlock.list") or ""
        rows = output("rpm", "-qa", "--qf", "%{NAME} %{VERSION} -\n").splitlines()
        found = {
            name: (
                version,
                bool(re.search(rf"(?m)^{re.escape(name)}-[0-9]+:{re.escape(version)}-", locked)),
            )
            for name, version, _ in map(_three, rows)
        }
    return {
        name: (version.rpartition(":")[2].partition("-")[0], held)
        for name, (version, held) in found.items()
    }


def _three(row: str) -> list[str]:
    return [*row.split(" "), "", ""][:3]


def _family(installed: dict[str, tuple[str, bool]]) -> dict[str, str]:
    return {
        name: own
        for name, (own, _) in sorted(installed.items())
        if _FAMILY.search(name) and _VERSION.match(own)
    }


def _holding(driver: Driver, names: Iterable[str], hold: bool) -> str:
    if not (listed := shlex.join(names)):
        return "true"
    if driver.installer == "apt":
        return f"{PATIENTLY}patiently apt-mark {'hold' if hold else 'unhold'} {listed}"
    return f"dnf -q versionlock delete {listed} || true" + (
        f"\ndnf -q versionlock add {listed}" if hold else ""
    )


def _installing(driver: Driver, family: dict[str, str], leaving: Sequence[str]) -> str:
    """In one transaction, so that a driver which cannot be had leaves the old one whole, and held."""
    headers = f"$({driver.headers})"
    if driver.installer == "apt":
        # The pin chooses the versions. A package with the old branch in its name has no successor.
        wanted = {driver.modules, *driver.others}
        gone = [
            n for n in leaving if n == driver.rival or "fabric" in n or re.search(r"-[0-9]{3}\b", n)
        ]
        names = shlex.join(
            [*sorted(wanted.union(leaving).difference(gone)), *(f"{name}-" for name in gone)]
        )
        lines = [f"{PATIENTLY}patiently apt-get update -q"]
        lines += (
            [_NON_FREE.format(package=driver.modules, file=driver.non_free)]
            if driver.non_free
            else []
        )
        has = (
            f"apt-cache policy {driver.modules} | grep -q 'Candidate: "
            f"\\([0-9]:\\)\\?{driver.version}[.-]'"
        )
        lines.append(
            f"{has} || {{ echo 'No repository has {driver.modules} {driver.version}.' "
            f">&2; exit 1; }}"
        )
        lines.append(_NO_STUB.format(install=_APT_INSTALL, names=names, branch=driver.version[:3]))
        return "\n".join([*lines, f"{_APT_INSTALL} {headers}", f"{_APT_INSTALL} {names}"])
    pattern = f"-{driver.version}{'.*' if driver.version.count('.') < 2 else ''}"
    names = shlex.join(name + pattern for name in (driver.modules, *driver.others))
    lines = [f"dnf -qy install {headers}"]
    if driver.stream:
        lines += ["dnf -qy module reset nvidia-driver", f"dnf -qy module enable {driver.stream}"]
    lines.append(f"dnf -qy --disableplugin=versionlock install --allowerasing {names}")
    return "\n".join([*lines, _holding(driver, family, hold=False)])


def _installing_manager(driver: Driver, version: str, installed: Iterable[str]) -> str:
    if driver.installer == "apt":
        return f"{_APT_INSTALL} '{driver.manager}={version}-*'"
    dnf = "dnf -qy --disableplugin=versionlock"
    # It had another name before 580, and the two share files.
    for old in {"nvidia-fabric-manager", "nvidia-fabricmanager"}.intersection(installed):
        if old != driver.manager:
            return f"{dnf} swap {old} {driver.manager}-{version}\n{_holding(driver, [old], False)}"
    return f"{dnf} install --allowerasing {driver.manager}-{version}"


def driver_steps(driver: Driver) -> Iterator[Step]:
    if os.path.exists("/usr/bin/nvidia-uninstall"):
        raise Refused(
            "its driver came from NVIDIA's .run file, which only `nvidia-uninstall` removes"
        )

    def fits(version: str) -> bool:
        return f"{version}.".startswith(f"{driver.version}.")

    installed = _installed(driver.installer)
    family, loaded = _family(installed), os.path.exists("/sys/module/nvidia")
    built = [own for name, own in family.items() if "-dkms-" in name]
    missing = [name for name in (driver.modules, *driver.others) if name not in installed]
    if installing := bool(missing) or not fits(family.get(driver.modules, "")):
        # Helpers with a version of their own, as Debian's nvidia-modprobe, are not of the old
        # driver.
        olds = {
            family[name]
            for name in family
            if name in (driver.modules, driver.rival) or _CORE.search(name)
        }
        leaving = [
            n for n, own in family.items() if n == driver.rival or (own in olds and not fits(own))
        ]
        what = f"install {driver.modules} {driver.version}"
        what += f", in place of driver {family[leaving[0]]}" if leaving else ""
        yield Step(
            what, _installing(driver, family, leaving), harms_jobs=loaded, replaces=bool(leaving)
        )
        installed = _installed(driver.installer)
    elif built and not any(map(fits, built)):
        raise Refused(
            f"the packages of driver {driver.version} have installed {built[-1]}, "
            "so `nvidia.driver` has to name that"
        )

    # For a guard, nothing has been installed meanwhile.
    version = installed.get(driver.modules, ("", False))[0]
    known = fits(version)
    if driver.manager and (not known or installed.get(driver.manager, ("", False))[0] != version):
        exact = _installing_manager(driver, version, installed)
        what = f"install Fabric Manager {version if known else 'of the same version'}"
        yield Step(what, exact, harms_jobs=driver.manager in installed and loaded)
        installed = _installed(driver.installer)
    if (loose := [name for name in _family(installed) if not installed[name][1]]) or (
        installing and not known
    ):
        yield Step("hold the driver's packages", _holding(driver, loose, hold=True))
