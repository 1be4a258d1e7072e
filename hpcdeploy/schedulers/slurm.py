"""Questions for a running Slurm, and the readers of its answers."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdeploy import hostlist
from hpcdeploy.probe.command import Run

NODES = Run("sinfo --all --noheader --Node --format '%N|%R|%T|%E'", seconds=30)
BUSY = Run("squeue --all --noheader --states RUNNING,SUSPENDED,CONFIGURING --format %N", seconds=30)


@dataclass(frozen=True)
class Node:
    partitions: frozenset[str]
    state: str
    reason: str

    @property
    def idle(self) -> bool:
        return self.state == "idle"

    @property
    def healthy(self) -> bool:
        # A trailing * means not responding; the other marks are for power saving, reboots and reservations.
        usable = ("idle", "mixed", "allocated", "completing", "planned", "reserved")
        return self.state.rstrip("~#!%$@^+-") in usable


def read_nodes(output: str) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for line in output.splitlines():
        if len(fields := line.split("|", 3)) == 4:
            name, partition, state, reason = fields
            others = nodes[name].partitions if name in nodes else frozenset()
            nodes[name] = Node(others | {partition}, state, "" if reason == "none" else reason)
    return nodes


def read_busy(output: str) -> frozenset[str]:
    return frozenset(name for line in set(output.split()) for name in hostlist.expand(line))


def srun(partition: str, hosts: Sequence[str], minutes: int = 3) -> str:
    """The start of a command that runs one task on each host now, or gives up."""
    options = ["--job-name=hpcdeploy-check", f"--partition={partition}", f"--nodelist={','.join(hosts)}"]
    options += [f"--nodes={len(hosts)}", "--ntasks-per-node=1", "--immediate=30", "--chdir=/tmp", "--kill-on-bad-exit"]
    options += [f"--time={minutes}"]
    return shlex.join(["srun", *options])
