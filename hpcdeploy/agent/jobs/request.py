"""What a user asks for, and what that comes to on this cluster."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdeploy.agent.jobs.own_environment import Python
from hpcdeploy.agent.jobs.site import Software
from hpcdeploy.agent.jobs.snapshot import Snapshot
from hpcdeploy.agent.jobs.versions import Pinned
from hpcdeploy.agent.schedulers.interface import (
    GRACE,
    Shape,
)
from hpcdeploy.base.durations import UNLIMITED

_SHORT_GRACE = 25


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    env: str | None = None
    image: str | None = None
    nodes: int = 1
    gpus: int = 0
    cpus: int | None = None
    partition: str | None = None
    hosts: Sequence[str] = ()
    account: str | None = None
    qos: str | None = None
    seconds: int | None = None
    name: str | None = None
    mpi: bool = False
    binds: Sequence[str] = ()
    directives: Sequence[str] = ()
    per_node: bool = False
    after: str | None = None
    requeue: bool = False
    grace: int | None = None
    stall: int | None = None
    # Whether the user chose `per_node`, either way.
    as_given: bool = False

    @property
    def ranks(self) -> int:
        """On each host."""
        return 1 if self.per_node else self.gpus or 1

    @property
    def forbids_launcher(self) -> bool:
        """Under each of several ranks, a launcher would start a whole copy of the training."""
        return self.nodes * self.ranks > 1 and not (self.per_node or self.as_given)

    @property
    def seconds_to_save(self) -> int | None:
        if self.grace or not self.requeue:
            return self.grace
        return GRACE if (self.seconds or UNLIMITED) >= 1800 else _SHORT_GRACE


@dataclass(frozen=True)
class Placed:
    request: Request
    software: Software
    shape: Shape
    subnet: str | None
    pinned: Pinned
    # What the user's shell would run the command with. None in an image.
    python: Python | None = None
    snapshot: Snapshot | None = None


def job_name(command: Sequence[str]) -> str:
    """After the script or the program, in letters that every scheduler takes."""
    script = next(
        (word for word in command if re.fullmatch(r"[^\s=]+\.(py|sh|R|jl)", word)), command[0]
    )
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", os.path.splitext(os.path.basename(script))[0]).strip(
        "-"
    )[:40]
    return name if name[:1].isalpha() else f"job-{name}".strip("-")
