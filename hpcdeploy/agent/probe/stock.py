"""Takes stock of a host for `init --discover`.

It reads the kernel's tables, and touches no mounted file system.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent.probe.question import Question

_DAEMONS = ("slurmctld", "slurmd", "pbs_server", "pbs_mom", "sge_qmaster", "sge_execd")
_SLURM_FOLDERS = (
    "/etc/slurm",
    "/etc/slurm-llnl",
    "/run/slurm/conf",
    "/opt/slurm/etc",
    "/usr/local/etc",
)
# NVIDIA's VGA and 3D controllers. NVSwitches are bridges.
_NVIDIA, _DISPLAY = "0x10de", "0x03"


@dataclass(frozen=True)
class StockAdapter:
    name: str
    link_layer: str
    active: bool
    gigabits: float
    interfaces: list[str]


@dataclass(frozen=True)
class Stock:
    hostname: str
    # The address of this host that the SSH connection came to.
    reached_at: str
    # The package and the core of each logical CPU that is online.
    cores: list[str]
    gpus_on_bus: int
    # Megabits a second, for the interfaces that are hardware.
    speeds: dict[str, int]
    adapters: list[StockAdapter]
    mountinfo: str
    daemons: list[str]
    slurm_conf: str


@dataclass(frozen=True)
class TakeStock(Question[Stock]):
    # Where /sys and /proc lie.
    root: str = ""

    def answer(self) -> Stock:
        names = {_read(path).partition(".")[0] for path in self._glob("/proc/[0-9]*/comm")}
        confs = [
            os.environ.get("SLURM_CONF", ""),
            *(f"{self.root}{folder}/slurm.conf" for folder in _SLURM_FOLDERS),
        ]
        topologies = self._glob("/sys/devices/system/cpu/cpu[0-9]*/topology")
        speeds = {
            Path(d).parent.name: _read(Path(d).with_name("speed"))
            for d in self._glob("/sys/class/net/*/device")
        }
        return Stock(
            hostname=os.uname().nodename,
            reached_at=[*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""][2],
            cores=[
                f"{_read(f'{t}/physical_package_id')}:{_read(f'{t}/core_id')}" for t in topologies
            ],
            gpus_on_bus=sum(
                _read(f"{device}/vendor") == _NVIDIA
                and _read(f"{device}/class").startswith(_DISPLAY)
                for device in self._glob("/sys/bus/pci/devices/*")
            ),
            speeds={
                name: int(speed) for name, speed in speeds.items() if speed.isdigit() and int(speed)
            },
            adapters=[_adapter(Path(path)) for path in self._glob("/sys/class/infiniband/*")],
            mountinfo=_read(f"{self.root}/proc/self/mountinfo"),
            daemons=[name for name in _DAEMONS if name in names],
            slurm_conf=next((path for path in confs if os.path.isfile(path)), ""),
        )

    def _glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(self.root + pattern))


def _adapter(folder: Path) -> StockAdapter:
    ports = sorted(folder.glob("ports/*"))
    active = [port for port in ports if "ACTIVE" in _read(port / "state")]
    port = [*active, *ports, folder][0]
    rate = re.match(r"[0-9.]+", _read(port / "rate"))
    # Software RoCE has no device, and names its interface in `parent`.
    interfaces = (
        sorted(path.name for path in folder.glob("device/net/*"))
        or _read(folder / "parent").split()
    )
    return StockAdapter(
        folder.name,
        _read(port / "link_layer"),
        bool(active),
        float(rate[0] if rate else 0),
        interfaces,
    )


def _read(path: str | Path) -> str:
    """Empty for what has gone, or has no value now, as the speed of a link that is down."""
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""
