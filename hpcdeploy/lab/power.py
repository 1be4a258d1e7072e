"""Starts and stops the processes of a lab. A host's BMC runs this as a program.

Usage: python -m hpcdeploy.lab.power FILE on|off
"""

import contextlib
import fcntl
import json
import shlex
import subprocess
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hpcdeploy.lab import cgroups, machine

SWITCH = "switch"
# In the folder of a host that has no power.
DEAD = "dead"


def member(host: str) -> str:
    # Prefixed, because a cgroup cannot have the name of a file in its parent, such as `tasks`.
    return f"host-{host}"


def enter(switch: int) -> list[str]:
    return ["nsenter", f"--target={switch}", "--mount", "--net", "--pid", "--"]


@contextlib.contextmanager
def exclusive(lab: Path) -> Iterator[None]:
    """Each lab locks a byte of its own, so that none waits while another fetches packages."""
    lab.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (lab.parent / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, zlib.crc32(lab.name.encode()))
        yield


def spawn(lab: Path, member: str, command: list[str], log: Path) -> None:
    script = f"{cgroups.join_script(lab.name, member)}exec {shlex.join(command)}"
    with log.open("w") as output:
        subprocess.run(
            ["setsid", "--fork", "sh", "-ec", script],
            cwd="/",
            env={"PATH": machine.search_path()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


class Supply(NamedTuple):
    """One host's power. Its scripts run in the switch. Call it under `exclusive`."""

    lab: str
    host: str
    wire: str
    boot: str
    unplug: str

    def turn_on(self, switch: int) -> None:
        lab = Path(self.lab)
        cgroups.destroy(lab.name, member(self.host))
        machine.run([*enter(switch), "sh", "-e"], f"wire {self.host}", self.wire)
        log = lab / "hosts" / self.host / "log"
        spawn(lab, member(self.host), [*enter(switch), "sh", "-c", self.boot], log)


def turn_off(lab: Path, host: str, switch: int, unplug: str) -> None:
    cgroups.destroy(lab.name, member(host))
    machine.run([*enter(switch), "sh", "-e"], f"unplug {host}", unplug)


def _main(file: str, action: str) -> None:
    supply = Supply(**json.loads(Path(file).read_text()))
    lab = Path(supply.lab)
    with exclusive(lab):
        if not (switch := cgroups.first_process(lab.name, SWITCH)):
            return
        is_dead = (lab / "hosts" / supply.host / DEAD).exists()
        if action == "off":
            turn_off(lab, supply.host, switch, supply.unplug)
        elif not is_dead and not cgroups.processes(lab.name, member(supply.host)):
            supply.turn_on(switch)


if __name__ == "__main__":
    _main(*sys.argv[1:])
