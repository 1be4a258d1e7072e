"""A job's processes on this host, from /proc."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent.jobs import launchers

# In the variables of the steps that watch, which are no part of the user's program.
WATCHER = "HPCDEPLOY_WATCHER"
# They catch every signal. The first passes it on, which would make two.
_OF_APPTAINER = (
    "starter",
    "starter-suid",
    "apptainer",
    "squashfuse_ll",
    "fuse-overlayfs",
    "fuse2fs",
)
_TICKS = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    # R, S, D or T, as ps has them.
    state: str
    # With those of the children that it has waited for.
    cpu_seconds: float
    variables: Mapping[str, str]

    @property
    def program(self) -> str:
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/exe")
        return self.name

    @property
    def words(self) -> list[str]:
        return _text(f"/proc/{self.pid}/cmdline").split("\0")[:-1]

    def is_of(self, job: str) -> bool:
        own = self.variables
        return own.get("SLURM_JOB_ID") == job and "SLURM_STEP_ID" in own and WATCHER not in own

    def table(self, name: str) -> dict[str, str]:
        """Of a file with lines as `Key: value`."""
        lines = (line.partition(":") for line in _text(f"/proc/{self.pid}/{name}").splitlines())
        return {key: value.strip() for key, _, value in lines}

    def awaits(self, number: int) -> bool:
        """Whether it has a handler for the signal, or blocks it in order to wait for it."""
        status = self.table("status")
        masks = int(status.get("SigCgt", "0"), 16) | int(status.get("SigBlk", "0"), 16)
        return bool(masks >> (number - 1) & 1)

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.kill(self.pid, number)


def _text(path: str) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(path).read_bytes())
    return ""


def read(pid: int) -> Process | None:
    """None once it has ended."""
    head, _, rest = _text(f"/proc/{pid}/stat").rpartition(")")
    if not head or (fields := rest.split())[0] == "Z":
        return None
    pairs = (word.partition("=") for word in _text(f"/proc/{pid}/environ").split("\0"))
    return Process(
        pid,
        parent=int(fields[1]),
        name=head.partition("(")[2],
        state=fields[0].upper(),
        cpu_seconds=sum(map(int, fields[11:15])) / _TICKS,
        variables={name: value for name, _, value in pairs},
    )


def _own_pids() -> Iterator[int]:
    for entry in os.scandir("/proc"):
        with contextlib.suppress(OSError):
            if entry.name.isdigit() and entry.stat().st_uid == os.getuid():
                yield int(entry.name)


class Family:
    """The processes of a Slurm job's steps, or those given, with all that they have started."""

    def __init__(self, job: str = "", pids: Collection[int] = ()) -> None:
        own = {process.pid: process for process in map(read, _own_pids()) if process}
        self._children: dict[int, list[Process]] = {}
        for process in own.values():
            self._children.setdefault(process.parent, []).append(process)
        marked = {pid: process for pid, process in own.items() if pid in pids or process.is_of(job)}
        tops = [process for process in marked.values() if process.parent not in marked]
        self.members = {member.pid: member for top in tops for member in self.tree(top)}

    def tree(self, top: Process) -> list[Process]:
        found = [top]
        for process in found:
            found += self._children.get(process.pid, [])
        return found

    def ancestors(self, process: Process) -> Iterator[Process]:
        while process.parent in self.members:
            process = self.members[process.parent]
            yield process

    def launchers(self) -> list[str]:
        """The name of a training's launcher, for each rank that has started one."""
        names = {
            process.variables.get("RANK"): name
            for process in self.members.values()
            if (name := launchers.is_running(process.words)) and name != "vllm"
        }
        return list(names.values())

    def savers(self) -> list[Process]:
        """Those that wait for SIGUSR1, but for a rank's workers, which only inherit its handler."""
        waiting = {
            pid: process
            for pid, process in self.members.items()
            if process.name not in _OF_APPTAINER and process.awaits(signal.SIGUSR1)
        }

        def role(process: Process) -> tuple[str, str | None]:
            return process.program, process.variables.get("LOCAL_RANK")

        return [
            process
            for process in waiting.values()
            if not any(
                above.pid in waiting and role(above) == role(process)
                for above in self.ancestors(process)
            )
        ]


def kill_children() -> None:
    """An srun that is left waiting for a dead host would later cancel the next run's step, which
    has the same number.
    """
    for process in Family(pids=[os.getpid()]).members.values():
        if process.pid != os.getpid():
            process.send(signal.SIGKILL)
