"""Named ways to break a lab host, and to mend it again."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.lab import control, hardware
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.cuda import known_gpus
from hpcdeploy.spec.lab import in_containers
from hpcdeploy.spec.scheduler_folders import setup_of

_FOLDER = "/var/lib/lab-faults"
_CONSOLE = "/run/lab-fabric/console"


class Scripts(NamedTuple):
    make: str = "true"
    clear: str = "true"
    # A command that prints what the stand-ins find in the fault's file.
    note: str = "true"
    # Where that file lies.
    folder: str = _FOLDER


class Outside(NamedTuple):
    """For a fault that is done to the host, and not on it."""

    make: Callable[[Cluster, Host], None]
    clear: Callable[[Cluster, Host], None]


class Kind(NamedTuple):
    does: str
    needs: str
    # None where the host lacks what it needs.
    scripts: Callable[[Cluster, Host], Scripts | Outside | None]


def _of_gpu(cluster: Cluster, host: Host) -> Scripts | None:
    return Scripts() if host.group.spec.gpus and in_containers(cluster) else None


def _of_nvlink(cluster: Cluster, host: Host) -> Scripts | None:
    has_links = any(model.nvlinks for _, model in known_gpus([host.group]))
    return _of_gpu(cluster, host) if has_links and host.group.spec.gpu_count > 1 else None


def _xid(cluster: Cluster, host: Host) -> Scripts | None:
    bus = f"0000:{15 + host.group.spec.gpu_count:02x}:00"
    line = f"NVRM: Xid (PCI:{bus}): 79, GPU has fallen off the bus."
    # A boot empties the log, and with that the fault is gone.
    forget = "sed -i '/Xid .*: 79,/d' /run/lab-kernel-log"
    scripts = Scripts(f"dmesg --write '{line}'", forget, folder="/run/lab-faults")
    return scripts if _of_gpu(cluster, host) else None


def _rail(making: str, clearing: str) -> Callable[[Cluster, Host], Scripts | None]:
    def scripts(cluster: Cluster, host: Host) -> Scripts | None:
        if not (own := hardware.adapters(cluster, host)) or not in_containers(cluster):
            return None
        make, clear = (
            f"echo {shlex.quote(command.format(f'{host.name} {own[-1]}'))}"
            for command in (making, clearing)
        )
        # The subnet manager sweeps every two seconds.
        return Scripts(f"{make} > {_CONSOLE}; sleep 1", f"{clear} > {_CONSOLE}; sleep 3", make)

    return scripts


def _mtu(cluster: Cluster, host: Host) -> Scripts | None:
    networks = cluster.spec.networks
    if not (name := next((name for name in host.addresses if networks[name].mtu), None)):
        return None
    mtu = networks[name].mtu or 1500
    link = f"ip link set $(ip -o address show to {host.addresses[name]} | cut -d ' ' -f 2) mtu"
    return Scripts(f"{link} {1500 if mtu > 1500 else 1400}", f"{link} {mtu}")


def _mount(cluster: Cluster, host: Host) -> Scripts | None:
    stores = (s for s in cluster.spec.storage.values() if s.server != host.name)
    if not (path := next((s.path for s in stores if cluster.storage_of(host, s.path)), None)):
        return None
    kept = "/run/lab-lost-mount"
    return Scripts(
        f"mkdir -p {kept}; mount --bind {path} {kept}; mount --make-private {kept}; "
        f"umount -l {path}",
        f"! mountpoint -q {kept} || {{ mount --bind {kept} {path}; umount {kept}; }}",
    )


def _disk(cluster: Cluster, host: Host) -> Scripts:
    """A small file system in its place, so that this machine's own disk stays as it is."""
    fill = "mount -t tmpfs -o size=1m lab-full /tmp; head -c 2M /dev/zero > /tmp/full || true"
    return Scripts(
        fill, '[ "$(findmnt -no SOURCE /tmp | tail -n 1)" != lab-full ] || umount -l /tmp'
    )


def _slurmd(cluster: Cluster, host: Host) -> Scripts | None:
    unit = setup_of(cluster).node_unit
    scripts = Scripts(f"systemctl stop {unit}", f"systemctl start {unit}")
    return scripts if unit and host.has("compute") else None


_GPUS = "GPUs, in a container"
_RAILS = "an InfiniBand network, in a container"
_COUNTER = 'PerformanceSet "{{}}"[1] PortCounters.SymbolErrorCounter={}'
KINDS = {
    "gpu-lost": Kind("The last GPU is gone", _GPUS, _of_gpu),
    "gpu-ecc": Kind("The last GPU has uncorrectable memory errors", _GPUS, _of_gpu),
    "gpu-xid": Kind("The kernel logs Xid 79 for the last GPU", _GPUS, _xid),
    "gpu-hot": Kind("The last GPU is slowed by heat", _GPUS, _of_gpu),
    "nvlink-down": Kind("The last GPU loses its NVLinks", f"linked {_GPUS}", _of_nvlink),
    "rail-down": Kind(
        "The last rail's cable is pulled", _RAILS, _rail('Unlink "{}"[1]', 'ReLink "{}"[1]')
    ),
    "rail-errors": Kind(
        "The last rail counts symbol errors",
        _RAILS,
        _rail(_COUNTER.format(60000), _COUNTER.format(0)),
    ),
    "mtu": Kind("An interface gets a smaller MTU", "a network with an `mtu`", _mtu),
    "mount-lost": Kind("The first shared storage is unmounted", "shared storage", _mount),
    "disk-full": Kind("/tmp is full", "", _disk),
    "slurmd-dead": Kind("slurmd stops", "slurmd", _slurmd),
    "gpu-slow": Kind("The last GPU is slow, and reports no error", _GPUS, _of_gpu),
    "host-dead": Kind(
        "The host has no power", "", lambda *_: Outside(control.cut_power, control.restore_power)
    ),
    "host-frozen": Kind(
        "The host hangs until a power cycle", "", lambda *_: Outside(control.freeze, control.thaw)
    ),
    "wiped": Kind(
        "The host is reinstalled, and comes back bare",
        "",
        lambda *_: Outside(control.reinstall, lambda *_: None),
    ),
}


def change(cluster: Cluster, name: str, host: Host, clear: bool) -> None:
    """Making a fault twice, or clearing one that is not there, does nothing."""
    if not (kind := KINDS.get(name)):
        raise BadInput(Problem("usage", f"No fault is named {name!r}.", suggest(name, KINDS)))
    if not (scripts := kind.scripts(cluster, host)):
        able = fold(h.name for h in cluster.hosts.values() if kind.scripts(cluster, h))
        remedy = f"Name one of {able}." if able else "Declare that in the file."
        raise BadInput(Problem("usage", f"{name} needs a host with {kind.needs}.", remedy))
    effects.changing()
    if isinstance(scripts, Outside):
        action = scripts.clear if clear else scripts.make
        action(cluster, host)
        return
    mark = f"{scripts.folder}/{name}"
    if clear:
        script = f"[ -e {mark} ] || exit 0\n{scripts.clear}\nrm {mark}"
    else:
        noting = f"mkdir -p {scripts.folder}; {scripts.note} > {mark}"
        script = f"[ ! -e {mark} ] || exit 0\n{scripts.make}\n{noting}"
    control.run_on(cluster, host, script)
