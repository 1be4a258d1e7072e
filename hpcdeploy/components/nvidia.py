"""NVIDIA's driver, the reboot that it may need, and what has to run before jobs can use the GPUs."""

import shlex
from collections.abc import Iterator

from hpcdeploy.agent.changes.driver import Driver, driver_steps
from hpcdeploy.agent.changes.mig import layout_steps
from hpcdeploy.catalog import System, cuda_families
from hpcdeploy.components import kernel
from hpcdeploy.components.component import (
    NOTICE,
    Site,
    component,
    shared_by_hosts,
    template,
)
from hpcdeploy.components.program import program
from hpcdeploy.components.repositories import source, sources_folder
from hpcdeploy.spec import driver
from hpcdeploy.spec.cluster import Cluster, Group, Host
from hpcdeploy.spec.cuda import known_gpus
from hpcdeploy.spec.models.system import Repository
from hpcdeploy.state.ownership import DISTURBS
from hpcdeploy.state.resources import (
    Command,
    File,
    Folder,
    Package,
    Reboot,
    Resource,
    Service,
    excused,
)


def _lacks(pci_class: str) -> str:
    """Holds unless the host has an NVIDIA device of that class."""
    classes = (
        "grep -ls 0x10de /sys/bus/pci/devices/*/vendor | sed 's/vendor$/class/' | xargs -r cat"
    )
    return f"! {classes} | grep -q ^{pci_class}"


NO_GPU = excused(
    "the host has no NVIDIA GPU on its PCI bus", f"systemd-detect-virt -qc || {_lacks('0x03')}"
)
_UNIT, _SCRIPT, _MIG = (
    "hpcdeploy-gpus",
    "/usr/local/sbin/hpcdeploy-gpus",
    "/usr/local/sbin/hpcdeploy-mig",
)
_LOAD_REMEDY = (
    "Look in `dmesg`. With Secure Boot, "
    "the key that DKMS signs with has to be enrolled (`mokutil`)."
)


def driver_of(cluster: Cluster, group: Group) -> driver.Choice | None:
    """None if the group gets no driver, or cannot have its packages."""
    if not driver.gets_driver(cluster, group) or not cluster.spec.nvidia or not group.system:
        return None
    rehearsal = cluster.connection != cluster.spec.connection
    if driver.obstacle(cluster, group, group.system) or (
        rehearsal and cluster.spec.nvidia.repository
    ):
        return None
    return driver.choice(cluster, group, group.system)


@component("nvidia", "drivers")
def nvidia(site: Site, host: Host) -> Iterator[Resource]:
    cluster, group = site.cluster, host.group
    if not driver.gets_driver(cluster, group):
        return
    if not driver_of(cluster, group):
        # Outside a lab, deploy.support has refused it.
        yield Command(
            name="NVIDIA driver",
            guard=excused("its packages cannot be had here", "true"),
            script="true",
        )
        return
    on_fabric = any(cluster.spec.networks[name].kind != "ethernet" for name in host.addresses)
    yield from _resources(site, group, on_fabric)


@shared_by_hosts
def _resources(site: Site, group: Group, on_fabric: bool) -> tuple[Resource, ...]:
    assert group.system
    choice = driver.choice(site.cluster, group, group.system)
    return (
        *_packages(site, group, group.system, choice),
        _reboot(site, choice),
        *_fabric_manager(site, group, group.system, choice),
        *_mig(site, group),
        *_devices(site, group, on_fabric),
        *_dcgm(site, group.system, choice),
    )


def _packages(
    site: Site, group: Group, system: System, choice: driver.Choice
) -> Iterator[Resource]:
    wanted, apt = site.cluster.spec.nvidia, system.installer == "apt"
    assert wanted
    if wanted.repository:
        url = f"{wanted.repository}/{system.nvidia_distro}/{'sbsa' if group.arch == 'aarch64' else group.arch}"
        key = f"{url}/{system.nvidia_key}"
        if apt:
            origin, key = key, "/usr/share/keyrings/hpcdeploy-nvidia.asc"
            yield Command(
                name="key of NVIDIA's repository",
                guard=f"[ -s {key} ] || ! echo 'is yet to be fetched'",
                # apt's own helper, which knows its proxy.
                script=f"rm -f {key}.new\n"
                "/usr/lib/apt/apt-helper -oAPT::Sandbox::User=root download-file "
                f"'{origin}' {key}.new\n"
                f"install -m 644 {key}.new {key}; rm {key}.new",
                remedy=f"Check that the host reaches {origin}.",
            )
        yield source(site, system.installer, "nvidia", Repository.model_construct(url=url), key)
    if apt:
        pin = template(
            "nvidia-pin",
            version=wanted.driver,
            not_from=wanted.repository and system.release[0].title(),
        )
        yield File(name="/etc/apt/preferences.d/hpcdeploy-nvidia", content=pin.encode())
    else:
        yield Package(name="python3-dnf-plugin-versionlock", installer="dnf")
    # Before the packages, which then put it into the initrd.
    yield Folder(name="/etc/modprobe.d")
    off = f"# {NOTICE}\nblacklist nouveau\noptions nouveau modeset=0\n"
    yield File(name="/etc/modprobe.d/hpcdeploy-nouveau.conf", content=off.encode())
    from_debian = system.release[0] == "debian" and not wanted.repository
    headers = template("kernel-headers.sh", installer=system.installer, given=choice.headers)
    # Debian's are in non-free, which the script adds.
    names = () if from_debian else (choice.modules, choice.manager, choice.imex)
    version = wanted.driver + ("*" if wanted.driver.count(".") == 2 else ".*")
    versioned = [f"{name}{'=' if apt else '-'}{version}" for name in names if name]
    stream = f"nvidia-driver:{choice.branch}-{'open' if choice.open_modules else 'dkms'}"
    yield program(
        driver_steps,
        Driver(
            system.installer,
            wanted.driver,
            choice.modules,
            choice.rival,
            choice.others,
            headers,
            choice.manager,
            stream if system.module_streams else None,
            f"{sources_folder(site, 'apt')}/hpcdeploy-non-free.list" if from_debian else None,
            choice.imex,
        ),
        name="NVIDIA driver",
        needs_adopt=True,
        disturbs_jobs=True,
        uses_gpus=True,
        installs=(*choice.headers, choice.modules, *choice.others) if from_debian else (),
        requests=headers + shlex.join(["echo", *versioned]),
        # The packages stay, and so do their holds: without those, an upgrade would move them under
        # running jobs.
        undo="true",
        remedy=(
            "Check that the repositories have that driver, "
            "its Fabric Manager and the running kernel's headers."
        ),
    )


def _reboot(site: Site, choice: driver.Choice) -> Command:
    assert site.cluster.spec.nvidia
    guard = excused("a container has its machine's kernel")
    guard += template(
        "nvidia-loaded.sh",
        version=site.cluster.spec.nvidia.driver,
        open_modules=choice.open_modules,
    )
    # Ansible cannot outlast a reboot of the machine that it runs on.
    reboots = site.cluster.connection != "local"
    kind = Reboot if reboots else Command
    return kind(
        name="reboot for the NVIDIA driver",
        guard=guard,
        script=f"timeout 600 systemctl is-system-running --wait >/dev/null || true\n{guard}",
        cost="reboot",
        disturbs_jobs=True,
        uses_gpus=True,
        remedy="Rebuild the initrd, which may hold the old module, and apply again."
        if reboots
        else "Reboot this machine, and apply again.",
    )


def _fabric_manager(
    site: Site, group: Group, system: System, choice: driver.Choice
) -> Iterator[Resource]:
    if not choice.manager:
        return
    # Blackwell's switches are not on the PCI bus. They are managed over InfiniBand.
    over_infiniband = any(gpu.capability >= (10, 0) for _, gpu in known_gpus([group]))
    if over_infiniband:
        yield from (
            Package(name=name, installer=system.installer) for name in ("nvlsm", "infiniband-diags")
        )
        yield kernel.loaded("module for NVSwitches", system, ["ib_umad"], NO_GPU)
    folder = "/etc/systemd/system/nvidia-fabricmanager.service.d"
    lines = [
        f"# {NOTICE}",
        "[Service]",
        f"ExecStartPre=/sbin/modprobe -a nvidia{' ib_umad' if over_infiniband else ''}",
        "",
    ]
    yield from (
        Folder(name=folder),
        File(name=f"{folder}/hpcdeploy.conf", content="\n".join(lines).encode()),
    )
    yield Service(
        name="nvidia-fabricmanager",
        stamp=site.stamp("nvidia-fabricmanager"),
        inputs=(),
        # A virtual machine may leave the switches to its host.
        unless=NO_GPU
        + ("" if over_infiniband else excused("the host has no NVSwitch", _lacks("0x0680"))),
        disturbs_jobs=True,
        uses_gpus=True,
        remedy=_LOAD_REMEDY,
    )


def _mig(site: Site, group: Group) -> Iterator[Resource]:
    if not group.spec.has_mig:
        return
    layouts = [entry.mig for entry in group.spec.gpus for _ in range(entry.count)]
    undo = "nvidia-smi mig -dci || true; nvidia-smi mig -dgi || true; nvidia-smi -mig 0"
    split = program(
        layout_steps,
        layouts,
        name="MIG instances",
        needs_adopt=True,
        disturbs_jobs=True,
        uses_gpus=True,
        undo=DISTURBS + undo,
        remedy="End what uses the GPUs, or reboot. `nvidia-smi mig -lgip` lists their profiles.",
    )
    yield File(
        name=_MIG,
        content=f"#!/usr/bin/python3 -I\n# {NOTICE}\n{split.script}".encode(),
        mode=0o755,
        private=True,
    )
    if site.cluster.connection != "lab":
        yield split


def _devices(site: Site, group: Group, on_fabric: bool) -> Iterator[Resource]:
    assert site.cluster.spec.nvidia
    peermem, unit = site.cluster.spec.nvidia.peermem, f"/etc/systemd/system/{_UNIT}.service"
    values = {
        "peermem": "try" if peermem is None and on_fabric else peermem,
        "mig": group.spec.has_mig and _MIG,
    }
    yield File(name=_SCRIPT, content=template("gpus.sh", **values).encode(), mode=0o755)
    yield File(name=unit, content=template("gpus.service", script=_SCRIPT).encode())
    yield Service(
        name=_UNIT,
        stamp=site.stamp(_UNIT),
        inputs=(_SCRIPT, unit),
        ready="systemctl is-active nvidia-persistenced",
        unless=NO_GPU,
        cost="live",
        remedy=_LOAD_REMEDY,
    )


def _dcgm(site: Site, system: System, choice: driver.Choice) -> Iterator[Resource]:
    spec = site.cluster.spec
    if (spec.nvidia and spec.nvidia.dcgm) or (spec.monitoring and spec.monitoring.dcgm_exporter):
        family = next(
            (family for family, lowest in cuda_families().items() if choice.branch >= lowest), 11
        )
        yield Package(name=f"datacenter-gpu-manager-4-cuda{family}", installer=system.installer)
        yield Service(name="nvidia-dcgm", stamp=site.stamp("nvidia-dcgm"), inputs=(), unless=NO_GPU)
