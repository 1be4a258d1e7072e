"""Questions for a running Slurm, and the readers of its answers."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdeploy import hostlist
from hpcdeploy.probe.command import Run

NODES = Run("sinfo --all --noheader --Node --format '%N|%R|%T|%m|%c|%G|%E'", seconds=30)
BUSY = Run("squeue --all --noheader --states RUNNING,SUSPENDED,CONFIGURING --format %N", seconds=30)

# What srun says when the job never got its nodes.
NOT_STARTED = "Unable to allocate resources"


@dataclass(frozen=True)
class Node:
    partitions: frozenset[str]
    state: str
    reason: str
    mib: int
    cpus: int
    gpus: int

    @property
    def idle(self) -> bool:
        return self.state == "idle"

    @property
    def parked(self) -> bool:
        """Out of service with no job left on it."""
        return self.state.rstrip("*") in ("drained", "down", "inval", "maint", "fail")

    @property
    def healthy(self) -> bool:
        # A trailing * means not responding; the other marks are for power saving, reboots and reservations.
        usable = ("idle", "mixed", "allocated", "completing", "planned", "reserved")
        return self.state.rstrip("~#!%$@^+-") in usable


def read_nodes(output: str) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for line in output.splitlines():
        if len(fields := line.split("|", 6)) == 7:
            name, partition, state, mib, cpus, gres, reason = fields
            # As in `gpu:a100:4(S:0-1),shard:8`.
            gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)(?=[(,]|$)", gres)))
            others = nodes[name].partitions if name in nodes else frozenset()
            nodes[name] = Node(
                others | {partition}, state, "" if reason == "none" else reason, int(mib), int(cpus), gpus
            )
    return nodes


def read_busy(output: str) -> frozenset[str]:
    return frozenset(name for line in set(output.split()) for name in hostlist.expand(line))


def drain(host: str, reason: str) -> Run:
    return Run(shlex.join(["scontrol", "update", f"NodeName={host}", "State=DRAIN", f"Reason={reason}"]), seconds=30)


def srun(partition: str, hosts: Sequence[str], minutes: int = 3) -> str:
    """The start of a command that runs one task on each host now, or gives up."""
    options = ["--job-name=hpcdeploy-check", f"--partition={partition}", f"--nodelist={','.join(hosts)}"]
    options += [f"--nodes={len(hosts)}", "--ntasks-per-node=1", "--immediate=30", "--chdir=/tmp", "--kill-on-bad-exit"]
    options += [f"--time={minutes}"]
    return shlex.join(["srun", *options])
