"""Lab hosts as QEMU machines with Debian's kernel: their files, and the scripts that wire and boot
one.
"""

import os
import re
import shlex
from pathlib import Path

from hpcdeploy.lab import disk, repository
from hpcdeploy.lab.wiring import Wiring, machine_uuid
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.lab import REPOSITORY

_MOST_MEMORY, _USUAL_MEMORY = 4 * 2**30, 2**30
_SHARE = "9p trans=virtio,version=9p2000.L,msize=512000"
_SOFT_ROCE = """\
[Unit]
Description=Soft-RoCE, which stands in for the adapters

[Service]
Type=oneshot
ExecStart=modprobe -a rdma_rxe ib_uverbs rdma_ucm
ExecStart=udevadm settle
{commands}"""


def accelerated() -> bool:
    """/dev/kvm alone does not say so: inside some virtual machines it opens, and boots no ordinary
    kernel.
    """
    return os.access("/dev/kvm", os.W_OK) and bool(
        re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    )


def _shares(cluster: Cluster, host: Host, lab: Path) -> dict[str, Path]:
    # Debian has no client for the last two.
    return disk.shares(cluster, host, lab, ("external", "lustre", "beegfs"))


def files(cluster: Cluster, host: Host, wiring: Wiring, lab: Path) -> dict[str, str]:
    mounts = ["/dev/vda / ext4 defaults 0 0", f"packages {REPOSITORY} {_SHARE},ro 0 0"]
    mounts += [
        f"share{index} {path} {_SHARE},cache=mmap 0 0"
        for index, path in enumerate(_shares(cluster, host, lab))
    ]
    made = {
        "etc/fstab": "\n".join(mounts),
        # QEMU boots the image's own.
        "etc/initramfs-tools/update-initramfs.conf": "update_initramfs=no",
        "etc/systemd/system/multi-user.target.d/lab.conf": "[Unit]\nWants=lab-rdma.service",
    }
    adapters: list[str] = []
    for link in wiring.links(host):
        stem = f"etc/systemd/network/10-{link.interface}"
        made[f"{stem}.link"] = (
            f"[Match]\nMACAddress={link.mac}\nDriver=virtio_net\n\n[Link]\nName={link.interface}"
        )
        if link.preset:
            address = f"{link.address}/{link.bridge.subnet.prefixlen}"
            made[f"{stem}.network"] = (
                f"[Match]\nName={link.interface}\n\n[Network]\nAddress={address}"
            )
        if (network := cluster.spec.networks.get(link.network)) and network.kind == "roce":
            adapter = network.adapters[0] if network.adapters else f"rxe{len(adapters)}"
            adapters.append(f"ExecStart=rdma link add {adapter} type rxe netdev {link.interface}")
    if adapters:
        made["etc/systemd/system/lab-rdma.service"] = _SOFT_ROCE.format(
            commands="\n".join(adapters)
        )
    return made


def wire_script(host: Host, wiring: Wiring, folder: Path, image: Path) -> str:
    lines = []
    for link in wiring.links(host):
        lines += [
            f"ip link del dev {link.port} 2>/dev/null || true",
            f"ip tuntap add dev {link.port} mode tap",
        ]
        lines.append(link.plug)
    return "\n".join(
        [
            *lines,
            f"[ ! -e {folder}/disk.img ] || exit 0",
            disk.mount_script(folder, image),
            f"chroot {folder}/root systemctl enable --quiet systemd-networkd",
            f"mkfs.ext4 -qF -d {folder}/root {folder}/new.img 32G",
            f"umount {folder}/root; truncate -s 4G {folder}/spare.img; "
            f"mv {folder}/new.img {folder}/disk.img",
        ]
    )


def boot_script(cluster: Cluster, host: Host, wiring: Wiring, lab: Path, image: Path) -> str:
    spec, folder = host.group.spec, lab / "hosts" / host.name
    cpus, memory = (
        min(spec.cpu_count or 1, os.cpu_count() or 1),
        min(spec.memory or _USUAL_MEMORY, _MOST_MEMORY),
    )
    command = [
        "qemu-system-x86_64",
        "-nodefaults",
        "-display",
        "none",
        "-serial",
        "file:/dev/stdout",
    ]
    command += (
        ["-accel", "kvm", "-cpu", "host"] if accelerated() else ["-accel", "tcg", "-cpu", "Nehalem"]
    )
    command += ["-smp", str(cpus), "-m", str(memory // 2**20), "-device", "virtio-rng-pci"]
    command += ["-uuid", str(machine_uuid(lab, host.name))]
    command += ["-kernel", f"{image}/vmlinuz", "-initrd", f"{image}/initrd.img"]
    command += ["-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off cryptomgr.notests"]
    for name in ("disk", "spare"):
        command += ["-drive", f"file={folder}/{name}.img,format=raw,if=virtio,cache=unsafe"]
    shares = {
        f"share{index}": path for index, path in enumerate(_shares(cluster, host, lab).values())
    }
    for tag, path in {"packages": repository.pool(image), **shares}.items():
        mode = ",readonly=on" if tag == "packages" else ""
        command += [
            "-virtfs",
            f"local,path={path},mount_tag={tag},security_model=passthrough{mode}",
        ]
    for index, link in enumerate(wiring.links(host)):
        command += ["-netdev", f"tap,id=net{index},ifname={link.port},script=no,downscript=no"]
        command += ["-device", f"virtio-net-pci,netdev=net{index},mac={link.mac},romfile="]
    return f"exec {shlex.join(command)}"
