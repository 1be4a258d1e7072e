"""The local file systems that jobs need have room."""

from __future__ import annotations

import shlex

from hpcdeploy.agent.health.expected import Expected
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, failed, not_judged, passed
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.probe.command import Run

# It is full with less than both. A hundredth of a large disk is room enough.
_LEAST_SHARE = 0.01
_LEAST_BYTES = 2**30


def _space(expected: Expected) -> dict[str, Run]:
    script = f"stat -f -c '%a %b %S %d %c %n' -- {shlex.join(expected.local_folders)} || true"
    return {"host.disk": Run(script, seconds=15)} if expected.local_folders else {}


@node_check(
    "host.disk",
    "`/`, `/tmp`, `/var/spool` and scratch have inodes, and 1% or 1 GiB free",
    asks=_space,
    harm=Harm.BREAKS_JOBS,
    cure=Cure.CLEANUP,
)
def disk(node: Subject) -> Result:
    output = node.output("host.disk")
    for line in output.out.splitlines():
        *numbers, folder = line.split(" ", 5)
        free, blocks, block_size, free_inodes, inodes = map(int, numbers)
        remedy = f"Look at `du -xd2 {folder}`."
        if free < blocks * _LEAST_SHARE and free * block_size < _LEAST_BYTES:
            return failed(f"The file system of {folder} is full.", remedy=remedy)
        if inodes and not free_inodes:
            return failed(f"The file system of {folder} has no inode left.", remedy=remedy)
    if not output.out:
        return not_judged(f"Not tested: {output.gist()}.")
    return passed("The local file systems have room.")
