"""Stand-ins for the GPUs and the InfiniBand fabric of container hosts."""

import os
import shlex
import shutil
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from hpcdeploy.lab import gpus, machine, repository
from hpcdeploy.spec import topology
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
_IMEX_UNIT = """\
[Service]
RuntimeDirectory=lab-imex
ExecStartPre=cp /etc/nvidia-imex/nodes_config.cfg /run/lab-imex
ExecStart=/usr/local/bin/nvidia-imex-ctl --serve
[Install]
WantedBy=multi-user.target
"""


def adapters(cluster: Cluster, host: Host) -> list[str]:
    """Unless the file names them, a host has one for each GPU."""
    networks = [
        n for n in map(cluster.spec.networks.get, host.addresses) if n and n.kind == "infiniband"
    ]
    named = [adapter for network in networks for adapter in network.adapters or ()]
    count = max(host.group.spec.gpu_count, 1) if networks else 0
    return named or [f"mlx5_{number}" for number in range(count)]


def _leaves(cluster: Cluster) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Each host's switch, and the switches above each switch, as the file declares them."""
    branches = topology.completed(cluster, topology.declared_tree(cluster))
    lowest = [branch for branch in branches if branch.kind == "Nodes"]
    leaf_of = dict.fromkeys(cluster.hosts, lowest[0].name if lowest else "leaf")
    leaf_of |= {host: branch.name for branch in lowest for host in branch.below}
    above: dict[str, list[str]] = {}
    for branch in (branch for branch in branches if branch.kind == "Switches"):
        for name in branch.below:
            above.setdefault(name, []).append(branch.name)
    return leaf_of, above


@lru_cache(1)
def fabric(cluster: Cluster) -> tuple[str, dict[str, str]]:
    """In ibsim's form, and a switch that each host reaches. Each rail has leaves of its own."""
    leaf_of, above = _leaves(cluster)
    ports: dict[str, list[str]] = {}

    def cable(one: str, other: str) -> None:
        ours, theirs = ports.setdefault(one, []), ports.setdefault(other, [])
        ours.append(f'"{other}"[{len(theirs) + 1}]')
        theirs.append(f'"{one}"[{len(ours)}]')

    for name, uppers in above.items():
        for upper in uppers if name not in leaf_of.values() else ():
            cable(name, upper)
    ends: set[str] = set()
    reached: dict[str, str] = {}
    for host in cluster.hosts.values():
        for rail, adapter in enumerate(adapters(cluster, host), 1):
            name = leaf_of[host.name]
            if (leaf := f"{name}/{rail}") not in ports:
                for upper in above.get(name, [f"{name}/spine"]):
                    cable(leaf, upper)
            cable(leaf, f"{host.name} {adapter}")
            ends.add(f"{host.name} {adapter}")
            reached.setdefault(host.name, leaf)
    lines = []
    for name in sorted(ports, key=ends.__contains__):
        lines += [f'{"Hca" if name in ends else "Switch"} {len(ports[name])} "{name}"']
        lines += [*(f"[{number}] {far}" for number, far in enumerate(ports[name], 1)), ""]
    return "\n".join(lines), reached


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
    for name in ("nvidia-smi", "dmesg", "nvidia-bug-report.sh"):
        _program(name, disk / "usr/local/bin" / name)
    _program("nvidia-smi", disk / "usr/local/bin/lab-gpu-load")
    if topology.rack_size(host.group) or host.name in topology.domain_of(cluster):
        _program("nvidia-imex-ctl", disk / "usr/local/bin/nvidia-imex-ctl")
        _write(disk / "usr/lib/systemd/system/nvidia-imex.service", _IMEX_UNIT)
        channel = "c /dev/nvidia-caps-imex-channels/channel0 0666 - - - 1:99\n"
        _write(disk / "etc/tmpfiles.d/lab-imex.conf", channel)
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
    net, reached = fabric(cluster)
    values = {
        "HOST": host.name,
        "SWITCH": reached[host.name],
        "ADAPTERS": " ".join(own),
        "BRIDGES": " ".join(bridges),
        "RATE": str(round(speed * 8 / 1e9) or 400),
        "TOOLS": TOOLS,
        "UMAD2SIM": f"{TOOLS}/{library.relative_to(simulator(tree))}",
    }
    _write(disk / "etc/lab/fabric", "".join(f"{k}={shlex.quote(v)}\n" for k, v in values.items()))
    _write(disk / "etc/lab/fabric.net", net)
    _program("fabric", disk / f"{TOOLS[1:]}-fabric")
    for name in _DIAGNOSTICS:
        _program("infiniband-tool", disk / "usr/local/bin" / name)
    units = disk / "etc/systemd/system"
    _program("adapters", disk / f"{TOOLS[1:]}-adapters")
    more = f"ExecStart={TOOLS}-adapters\n" if bridges else ""
    _write(units / "lab-fabric.service", _UNIT + more)
    _write(units / "multi-user.target.d/lab-fabric.conf", "[Unit]\nWants=lab-fabric.service\n")
