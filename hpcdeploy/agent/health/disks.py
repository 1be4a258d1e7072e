"""The local file systems that jobs need have room."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run

FOLDERS = ("/", "/tmp", "/var/spool")
# It is full with less than both. A hundredth of a large disk is room enough.
_LEAST_SHARE = 0.01
_LEAST_BYTES = 2**30


def space(folders: Sequence[str]) -> Run:
    return Run(f"stat -f -c '%a %b %S %d %c %n' -- {shlex.join(folders)} || true", seconds=15)


def disk(output: Output) -> Result:
    for line in output.out.splitlines():
        *numbers, folder = line.split(" ", 5)
        free, blocks, block_size, free_inodes, inodes = map(int, numbers)
        if free < blocks * _LEAST_SHARE and free * block_size < _LEAST_BYTES:
            message = f"The file system of {folder} is full."
        elif inodes and not free_inodes:
            message = f"The file system of {folder} has no inode left."
        else:
            continue
        return Result("host.disk", "fail", (), message, remedy=f"Look at `du -xd2 {folder}`.")
    if not output.out:
        return Result("host.disk", "skip", (), f"Not tested: {output.gist()}.")
    return Result("host.disk", "pass", (), "The local file systems have room.")
