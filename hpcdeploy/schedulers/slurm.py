"""Questions for a running Slurm, and the readers of its answers."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from hpcdeploy import hostlist
from hpcdeploy.probe.command import Run

NODES = Run("sinfo --all --noheader --Node --format '%N|%R|%T|%m|%c|%G|%E'", seconds=30)
# Those that are queued, running, suspended or ending.
JOBS = Run("squeue --all --noheader --format '%i|%P|%N'", seconds=30)

_STEP = ("--chdir=/tmp", "--kill-on-bad-exit")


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
    def invalid(self) -> bool:
        return self.state.startswith("inval")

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


@dataclass(frozen=True)
class Job:
    id: str
    partitions: tuple[str, ...]
    nodes: frozenset[str]


def read_jobs(output: str) -> list[Job]:
    rows = (fields for line in output.splitlines() if len(fields := line.split("|")) == 3)
    return [Job(id, tuple(partitions.split(",")), frozenset(hostlist.expand(nodes))) for id, partitions, nodes in rows]


def job_list(ids: Collection[str]) -> str:
    """For a message."""
    first = ", ".join(sorted(ids, key=hostlist.natural)[:10])
    return f"job{'s' * (len(ids) > 1)} {first}{f' and {len(ids) - 10:,} more' * (len(ids) > 10)}"


def update(hosts: Sequence[str], state: Literal["DRAIN", "RESUME"], reason: str = "") -> Iterator[Run]:
    # In pieces, because the kernel limits the length of an argument.
    for start in range(0, len(hosts), 1000):
        words = ["scontrol", "update", f"NodeName={','.join(hosts[start : start + 1000])}", f"State={state}"]
        yield Run(shlex.join([*words, *[f"Reason={reason}"] * bool(reason)]), seconds=30)


def state_protocol(folder: str) -> Run:
    """Prints the protocol number of the release that saved its state there. It follows the text PROTOCOL_VERSION."""
    return Run(shlex.join(["od", "-An", "-tu1", "-j21", "-N1", "--", f"{folder}/node_state"]))


def _allocation(partition: str, hosts: Sequence[str], minutes: int) -> list[str]:
    options = ["--job-name=hpcdeploy-check", f"--partition={partition}", f"--nodelist={','.join(hosts)}"]
    return [*options, f"--nodes={len(hosts)}", "--ntasks-per-node=1", "--immediate=30", f"--time={minutes}"]


def srun(partition: str, hosts: Sequence[str]) -> str:
    """The start of a command that runs one task on each host now, or gives up."""
    return shlex.join(["srun", *_allocation(partition, hosts, 3), *_STEP])


def srun_alone(partition: str, hosts: Sequence[str], minutes: int, gpus: int) -> str:
    """The same with each host to itself. `srun --exclusive` alone would leave the task only one of the CPUs."""
    whole = ["--exclusive", "--mem=0", *[f"--gres=gpu:{gpus}"] * bool(gpus)]
    return shlex.join(["salloc", "--quiet", *_allocation(partition, hosts, minutes), *whole, "srun", *_STEP])


def never_started(error: str) -> bool:
    """Whether srun or salloc said that the job did not get its nodes."""
    return "Unable to allocate resources" in error or "Job submit/allocate failed" in error
