"""Installs NVIDIA's driver as one family of packages with one version, and holds it there."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hpcdeploy.agent.changes.steps import PATIENTLY, Refused, Step, output, text_of

# Toolkits and helpers have such names too, but not a driver's version.
_FAMILY = re.compile(r"nvidia|^libcuda|^cuda-drivers|^libnvcuvid|^libnvsdm")
_VERSION = re.compile(r"[0-9]{3}\.[0-9.]+")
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
    imex: str | None = None

    def fits(self, version: str) -> bool:
        return f"{version}.".startswith(f"{self.version}.")


class Installed(NamedTuple):
    """What a host has."""

    # Each package's version, without epoch and revision.
    versions: dict[str, str]
    held: frozenset[str] = frozenset()
    is_loaded: bool = False
    is_from_run_file: bool = False

    @property
    def family(self) -> dict[str, str]:
        return {
            name: version
            for name, version in sorted(self.versions.items())
            if _FAMILY.search(name) and _VERSION.match(version)
        }


def _read(installer: str) -> Installed:
    versions = {}
    held = set()
    if installer == "apt":
        rows = output("dpkg-query", "-Wf", "${Package} ${Version} ${db:Status-Abbrev}\n")
        for name, version, state in map(_three, rows.splitlines()):
            if state[1:2] == "i":
                versions[name] = version.rpartition(":")[2].partition("-")[0]
            if state[:2] == "hi":
                held.add(name)
    else:
        locked = text_of("/etc/dnf/plugins/versionlock.list") or ""
        rows = output("rpm", "-qa", "--qf", "%{NAME} %{VERSION} -\n")
        for name, version, _ in map(_three, rows.splitlines()):
            versions[name] = version
            if re.search(rf"(?m)^{re.escape(name)}-[0-9]+:{re.escape(version)}-", locked):
                held.add(name)
    return Installed(
        versions,
        frozenset(held),
        is_loaded=os.path.exists("/sys/module/nvidia"),
        is_from_run_file=os.path.exists("/usr/bin/nvidia-uninstall"),
    )


def _three(row: str) -> list[str]:
    return [*row.split(" "), "", ""][:3]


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
        gone = [n for n in leaving if n == driver.rival or re.search(r"fabric|imex|-[0-9]{3}\b", n)]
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


def _installing_daemon(driver: Driver, name: str, version: str, installed: Iterable[str]) -> str:
    """Fabric Manager or IMEX. Neither starts beside a driver of another version."""
    if driver.installer == "apt":
        return f"{_APT_INSTALL} '{name}={version}-*'"
    dnf = "dnf -qy --disableplugin=versionlock"
    # Both had other names before 580, and the old and the new share files.
    names = r"nvidia-imex(-[0-9]{3})?" if name == driver.imex else "nvidia-fabric-?manager"
    for old in installed:
        if old != name and re.fullmatch(names, old):
            return f"{dnf} swap {old} {name}-{version}\n{_holding(driver, [old], False)}"
    return f"{dnf} install --allowerasing {name}-{version}"


def modules_step(driver: Driver, installed: Installed) -> Step | None:
    if installed.is_from_run_file:
        raise Refused(
            "its driver came from NVIDIA's .run file, which only `nvidia-uninstall` removes"
        )
    family = installed.family
    is_whole = all(name in installed.versions for name in (driver.modules, *driver.others))
    if is_whole and driver.fits(family.get(driver.modules, "")):
        built = [version for name, version in family.items() if "-dkms-" in name]
        if built and not any(map(driver.fits, built)):
            raise Refused(
                f"the packages of driver {driver.version} have installed {built[-1]}, "
                "so `nvidia.driver` has to name that"
            )
        return None
    # Helpers with a version of their own, as Debian's nvidia-modprobe, are not of the old driver.
    old_versions = {
        version
        for name, version in family.items()
        if (name in (driver.modules, driver.rival) or _CORE.search(name))
        and not driver.fits(version)
    }
    leaving = [name for name in family if name == driver.rival or family[name] in old_versions]
    what = f"install {driver.modules} {driver.version}"
    if leaving:
        what += f", in place of driver {family[leaving[0]]}"
    script = _installing(driver, family, leaving)
    return Step(what, script, harms_jobs=installed.is_loaded, replaces=bool(leaving))


def manager_step(driver: Driver, installed: Installed) -> Step | None:
    return _daemon_step("Fabric Manager", driver.manager, driver, installed)


def imex_step(driver: Driver, installed: Installed) -> Step | None:
    return _daemon_step("IMEX", driver.imex, driver, installed)


def _daemon_step(title: str, name: str | None, driver: Driver, installed: Installed) -> Step | None:
    # For a guard, the driver has not been installed meanwhile.
    version = installed.versions.get(driver.modules, "")
    is_known = driver.fits(version)
    if not name or (is_known and installed.versions.get(name) == version):
        return None
    return Step(
        f"install {title} {version if is_known else 'of the same version'}",
        _installing_daemon(driver, name, version, installed.versions),
        harms_jobs=name in installed.versions and installed.is_loaded,
    )


def holding_step(driver: Driver, installed: Installed) -> Step | None:
    loose = [name for name in installed.family if name not in installed.held]
    if not loose and driver.fits(installed.versions.get(driver.modules, "")):
        return None
    return Step("hold the driver's packages", _holding(driver, loose, hold=True))


def driver_steps(driver: Driver) -> Iterator[Step]:
    installed = _read(driver.installer)
    for decide in (modules_step, manager_step, imex_step, holding_step):
        if step := decide(driver, installed):
            yield step
            installed = _read(driver.installer)
