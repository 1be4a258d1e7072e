"""Measures what a job uses of this host."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.watch.channel import Message
from hpcdeploy.agent.watch.processes import Family

_GPUS = Run(
    "nvidia-smi --query-gpu=index,uuid,utilization.gpu,memory.used --format=csv,noheader,nounits",
    seconds=20,
)
_GPU_SECONDS = 30
_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_MOST_FILES = 100_000


def read_gpus(listing: str, visible: list[str]) -> list[tuple[float, int]]:
    """The use, from 0 to 1, and the bytes of each of the job's GPUs. MIG gives no use."""
    rows = [[word.strip() for word in line.split(",")] for line in listing.splitlines()]
    rows = [row for row in rows if len(row) == 4]
    # In a cgroup it lists only the job's own.
    own = rows if len(rows) == len(visible) else [r for r in rows if {r[0], r[1]} & set(visible)]
    return [
        (int(use) / 100, int(used) * 2**20)
        for _, _, use, used in own
        if use.isdigit() and used.isdigit()
    ]


class Meter:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._visible = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        self._gpus_read = -float(_GPU_SECONDS)
        # The counts of a process that has ended go to its parent, or else are lost.
        self._cpu = 0.0
        self._written = 0

    def read(self, family: Family) -> Message:
        members = family.members.values()
        seconds = time.monotonic() - self._began
        self._cpu = max(self._cpu, sum(process.cpu_seconds for process in members))
        written = sum(int(process.table("io").get("write_bytes", 0)) for process in members)
        self._written = max(self._written, written)
        statuses = [process.table("status") for process in members]
        kibibytes = sum(
            int(status.get(key, "0").split()[0])
            for status in statuses
            for key in ("RssAnon", "RssShmem")
        )
        reading: Message = {
            "cpu_seconds": self._cpu,
            "cpu_capacity": seconds * int(os.environ.get("SLURM_CPUS_ON_NODE", 1)),
            "memory": kibibytes * 1024,
            "written": self._written,
        }
        if self._visible and seconds - self._gpus_read >= _GPU_SECONDS:
            self._gpus_read = seconds
            with contextlib.suppress(OSError):
                reading["gpus"] = read_gpus(_GPUS.answer().out, self._visible)
        return reading


def _files(folder: str, device: int) -> Iterator[os.stat_result]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            status = entry.stat(follow_symlinks=False)
            if status.st_dev == device:
                yield status
                if entry.is_dir(follow_symlinks=False):
                    yield from _files(entry.path, device)


def filled_folder(since: float) -> str | None:
    """One on a disk that is nearly full, where this user's new files take more than is left."""
    for folder in _FOLDERS:
        with contextlib.suppress(OSError):
            disk = os.statvfs(folder)
            files = itertools.islice(_files(folder, os.stat(folder).st_dev), _MOST_FILES)
            own = sum(
                status.st_blocks * 512
                for status in files
                if status.st_uid == os.getuid() and status.st_mtime >= since
            )
            if disk.f_bavail < disk.f_blocks / 10 and own > disk.f_bavail * disk.f_frsize:
                return folder
    return None
