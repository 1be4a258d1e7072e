"""Prepares one lab host's disk, and the script that boots it."""

import hashlib
import shlex
import stat
from pathlib import Path

from hpcdeploy.lab import machine
from hpcdeploy.lab.wiring import Wiring
from hpcdeploy.spec.cluster import Cluster, Host

PORT_FILTER = Path("/run/bpf/port")


def prepare_disk(folder: Path, host: Host, wiring: Wiring, authorized_key: str) -> str:
    """Write what an installer would, unless the host has a disk already. Returns the host's public key."""
    disk = folder / "disk"
    key = disk / "etc/ssh/ssh_host_ed25519_key"
    if not (folder / "work").exists():
        names = [f"{address} {name}" for name, address in wiring.unaddressed.items()]
        # As Debian's installer does, where the host has no name server to find it by.
        names += [f"127.0.1.1 {host.name}"] * (host.name not in wiring.unaddressed)
        devices = ["c /dev/fuse 0666 - - - 10:229"]
        # Stand-ins, with the numbers of /dev/null's family, so that the scheduler has GPUs to hand out.
        devices += [f"c /dev/nvidia{n} 0666 - - - 1:{100 + n}" for n in range(min(host.group.spec.gpu_count, 128))]
        files = {
            "etc/hostname": host.name,
            "etc/hosts": "\n".join(["127.0.0.1 localhost", "::1 localhost ip6-localhost", *names]),
            "etc/tmpfiles.d/lab.conf": "\n".join(devices),
            "root/.ssh/authorized_keys": authorized_key.strip(),
        }
        for name, text in files.items():
            (disk / name).parent.mkdir(parents=True, exist_ok=True)
            (disk / name).write_text(f"{text}\n")
        (disk / "root").chmod(stat.S_IRWXU)
        make_key(key)
        (folder / "root").mkdir(exist_ok=True)
        (folder / "work").mkdir()
    return Path(f"{key}.pub").read_text().strip()


def make_key(path: Path) -> None:
    if not Path(f"{path}.pub").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        machine.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", str(path)], "make an SSH key")


def wire_script(host: Host, wiring: Wiring, folder: Path, image: Path) -> str:
    """For the switch's namespaces. It first clears what an earlier boot of the host left."""
    name, root = host.name, folder / "root"
    lines = [f"ip link del dev {link.port} 2>/dev/null || true" for link in wiring.links(host)]
    lines += [f"ip netns del {name} 2>/dev/null || true", f"ip netns add {name}", f"ip -n {name} link set lo up"]
    for link in wiring.links(host):
        address = f"{link.address}/{link.bridge.subnet.prefixlen}{' nodad' * (link.address.version == 6)}"
        lines += [
            # The port is right, and the host starts at the default: setting that is for `apply`.
            f"ip link add name {link.port} mtu {link.bridge.mtu} type veth "
            f"peer name {link.interface} mtu 1500 netns {name}",
            f"ip link set dev {link.port} master {link.bridge.name} up",
            f"[ ! -e {PORT_FILTER} ] || {{ tc qdisc add dev {link.port} clsact; for way in ingress egress; do",
            f"  tc filter add dev {link.port} $way bpf direct-action object-pinned {PORT_FILTER}; done; }}",
            f"ip -n {name} address add {address} dev {link.interface}",
            f"ip -n {name} link set dev {link.interface} up",
        ]
    options = f"lowerdir={image},upperdir={folder}/disk,workdir={folder}/work"
    return "\n".join([*lines, f"mountpoint -q {root} || mount -t overlay overlay -o {options} {root}"])


def boot_script(cluster: Cluster, host: Host, lab: Path) -> str:
    command = ["systemd-nspawn", "--boot", "--quiet", f"--directory={lab}/hosts/{host.name}/root"]
    # The host takes its name from /etc/hostname. This one only has to be valid, and its own.
    command.append(f"--machine=lab-{hashlib.sha256(host.name.encode()).hexdigest()[:12]}")
    command += ["--register=no", "--keep-unit", "--console=passive", "--link-journal=no", "--settings=no"]
    command += [f"--network-namespace-path=/run/netns/{host.name}", "--resolv-conf=off", "--timezone=off"]
    command += ["--capability=CAP_NET_ADMIN", "--drop-capability=CAP_SYS_TIME"]
    for name, store in sorted(cluster.spec.storage.items(), key=lambda item: item[1].path):
        if store.kind == "external" and host in cluster.select(store.nodes):
            (lab / "storage" / name).mkdir(parents=True, exist_ok=True)
            command.append(f"--bind={lab}/storage/{name}:{store.path}")
    # 133 is how systemd-nspawn says that the host asked to reboot.
    return f"until {shlex.join(command)}; do [ $? = 133 ] || exit; done"
