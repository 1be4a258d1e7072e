"""Lab hosts as systemd containers: the scripts that wire and boot one, in the switch's namespaces."""

import hashlib
import shlex
from pathlib import Path

from hpcdeploy.lab import disk, hardware, repository
from hpcdeploy.lab.wiring import Wiring, machine_uuid
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.lab import REPOSITORY


def wire_script(host: Host, wiring: Wiring, folder: Path, image: Path) -> str:
    """It first clears what an earlier boot of the host left."""
    name = host.name
    lines = [f"ip link del dev {link.port} 2>/dev/null || true" for link in wiring.links(host)]
    lines += [
        f"ip netns del {name} 2>/dev/null || true",
        f"ip netns add {name}",
        f"ip -n {name} link set lo up",
    ]
    for link in wiring.links(host):
        # The port is right, and the host starts at the default: setting that is for `apply`.
        lines += [
            f"ip link add name {link.port} type veth peer name {link.interface} mtu 1500 "
            f"address {link.mac} netns {name}",
            link.plug,
        ]
        if link.preset:
            address = f"{link.address}/{link.bridge.subnet.prefixlen}{' nodad' if link.address.version == 6 else ''}"
            lines.append(f"ip -n {name} address add {address} dev {link.interface}")
            lines.append(f"ip -n {name} link set dev {link.interface} up")
    return "\n".join([*lines, disk.mount_script(folder, image)])


def boot_script(cluster: Cluster, host: Host, wiring: Wiring, lab: Path, image: Path) -> str:
    command = ["systemd-nspawn", "--boot", "--quiet", f"--directory={lab}/hosts/{host.name}/root"]
    # The host takes its name from /etc/hostname. This one only has to be valid, and its own.
    command.append(f"--machine=lab-{hashlib.sha256(host.name.encode()).hexdigest()[:12]}")
    command.append(f"--uuid={machine_uuid(lab, host.name)}")
    # Not a passive console, which nobody reads: once it is full, the host's systemd hangs on it.
    command += [
        "--register=no",
        "--keep-unit",
        "--console=read-only",
        "--link-journal=no",
        "--settings=no",
    ]
    # With the path alone, /sys/class/net would list the switch's interfaces.
    command += [f"--network-namespace-path=/run/netns/{host.name}", "--private-network"]
    command += ["--resolv-conf=off", "--timezone=off"]
    command += ["--capability=CAP_NET_ADMIN", "--drop-capability=CAP_SYS_TIME"]
    command.append(f"--bind-ro={repository.pool(image)}:{REPOSITORY}")
    if hardware.adapters(cluster, host):
        command.append(f"--bind-ro={hardware.simulator(image)}:{hardware.TOOLS}")
    # A container mounts nothing over the network, so every kind is a shared folder.
    shares = disk.shares(cluster, host, lab, ("external", "nfs", "iscsi", "lustre", "beegfs"))
    command += [f"--bind={folder}:{path}" for path, folder in shares.items()]
    # 133 is how systemd-nspawn says that the host asked to reboot.
    return f"until {shlex.join(command)}; do [ $? = 133 ] || exit; done"
