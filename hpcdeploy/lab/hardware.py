"""Stand-ins for the GPUs and the InfiniBand fabric of container hosts."""

import os
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from hpcdeploy.lab import gpus, machine, repository
from hpcdeploy.spec.cluster import Cluster, Host

# Where hosts see the unpacked simulator.
TOOLS = "/usr/local/lib/lab"
_STANDINS = Path(__file__).with_name("standins")
_DIAGNOSTICS = ("ibstat", "perfquery", "smpquery", "ibnetdiscover", "iblinkinfo", "ibqueryerrors")
_SIMULATOR = ("ibsim-utils", "libumad2sim0", "opensm")
_UNPACKED = ("ibsim-utils", "libumad2sim", "opensm", "libopensm", "libosm", "libibumad", "libibmad")
# A library whose cuInit returns 0.
_RETURN_ZERO = {"x86_64": "xor %eax, %eax; ret", "aarch64": "mov w0, 0; ret"}
_UNIT = f"""\
[Unit]
Before=ssh.service slurmd.service
[Service]
Type=oneshot
RemainAfterExit=yes
RuntimeDirectory=lab-fabric
ExecStart={TOOLS}-fabric
TimeoutStartSec=30
"""


def adapters(cluster: Cluster, host: Host) -> list[str]:
    """Unless the file names them, a host has one for each GPU."""
    networks = [
        n for n in map(cluster.spec.networks.get, host.addresses) if n and n.kind == "infiniband"
    ]
    named = [adapter for network in networks for adapter in network.adapters or ()]
    count = max(host.group.spec.gpu_count, 1) if networks else 0
    return named or [f"mlx5_{number}" for number in range(count)]


def topology(cluster: Cluster) -> str:
    """In ibsim's form. Each rail has a leaf switch, and one spine joins those."""
    rails: dict[int, list[str]] = {}
    for host in cluster.hosts.values():
        for rail, adapter in enumerate(adapters(cluster, host), 1):
            rails.setdefault(rail, []).append(f"{host.name} {adapter}")
    lines = [f'Switch {len(rails)} "spine"', *(f'[{rail}] "leaf{rail}"[1]' for rail in rails)]
    for rail, ends in rails.items():
        lines += ["", f'Switch {len(ends) + 1} "leaf{rail}"', f'[1] "spine"[{rail}]']
        lines += [f'[{port}] "{end}"[1]' for port, end in enumerate(ends, 2)]
    for rail, ends in rails.items():
        for port, end in enumerate(ends, 2):
            lines += ["", f'Hca 1 "{end}"', f'[1] "leaf{rail}"[{port}]']
    return "\n".join(lines) + "\n"


def simulator(tree: Path) -> Path:
    return repository.pool(tree).with_name("simulator")


def stock(tree: Path, say: Callable[[str], None]) -> None:
    """Unpacked and not installed, so that the hosts stay bare."""
    if not (folder := simulator(tree)).exists():
        repository.fetch(tree, _SIMULATOR, say)
        partial = folder.with_suffix(".partial")
        for package in repository.pool(tree).glob("*.deb"):
            if package.name.startswith(_UNPACKED):
                machine.run(["dpkg", "-x", str(package), str(partial)], f"unpack {package.name}")
        partial.rename(folder)


def install(cluster: Cluster, host: Host, disk: Path, tree: Path) -> None:
    """Writes them on a host's disk, while that is not mounted."""
    if host.group.spec.gpus:
        _gpus(cluster, host, disk)
    if own := adapters(cluster, host):
        _fabric(cluster, host, own, disk, tree)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _program(name: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(_STANDINS / name, path)
    path.chmod(0o755)


def _gpus(cluster: Cluster, host: Host, disk: Path) -> None:
    _write(disk / "etc/lab/gpus", gpus.describe(cluster, host))
    shutil.copyfile(_STANDINS / "gpu.xml", disk / "etc/lab/gpu.xml")
    for name in ("nvidia-smi", "dmesg"):
        _program(name, disk / "usr/local/bin" / name)
    _program("nvidia-smi", disk / "usr/local/bin/lab-gpu-load")
    # The loader looks there with no cache.
    library = disk / "usr/lib/libcuda.so.1"
    library.parent.mkdir(parents=True, exist_ok=True)
    source = f".globl cuInit; .type cuInit, %function; cuInit: {_RETURN_ZERO[os.uname().machine]}\n"
    machine.run(["as", "-o", f"{library}.o"], "assemble a stand-in for CUDA", source)
    machine.run(
        ["ld", "-shared", "-z", "noexecstack", "-o", str(library), f"{library}.o"], "link it"
    )
    Path(f"{library}.o").unlink()


def _fabric(cluster: Cluster, host: Host, own: list[str], disk: Path, tree: Path) -> None:
    speeds = (cluster.spec.networks[name] for name in host.addresses)
    speed = max(network.speed or 0 for network in speeds if network.kind == "infiniband")
    (library,) = simulator(tree).glob("usr/lib/*/umad2sim/libumad2sim.so")
    unused = (name for number in range(len(own) + 4) if (name := f"mlx5_{number}") not in own)
    bridges = list(unused)[:4] if gpus.has_switch_ports(host) else []
    values = {
        "HOST": host.name,
        "ADAPTERS": " ".join(own),
        "BRIDGES": " ".join(bridges),
        "RATE": str(round(speed * 8 / 1e9) or 400),
        "TOOLS": TOOLS,
        "UMAD2SIM": f"{TOOLS}/{library.relative_to(simulator(tree))}",
    }
    _write(disk / "etc/lab/fabric", "".join(f"{k}={shlex.quote(v)}\n" for k, v in values.items()))
    _write(disk / "etc/lab/fabric.net", topology(cluster))
    _program("fabric", disk / f"{TOOLS[1:]}-fabric")
    for name in _DIAGNOSTICS:
        _program("infiniband-tool", disk / "usr/local/bin" / name)
    units = disk / "etc/systemd/system"
    _program("adapters", disk / f"{TOOLS[1:]}-adapters")
    more = f"ExecStart={TOOLS}-adapters\n" if bridges else ""
    _write(units / "lab-fabric.service", _UNIT + more)
    _write(units / "multi-user.target.d/lab-fabric.conf", "[Unit]\nWants=lab-fabric.service\n")
