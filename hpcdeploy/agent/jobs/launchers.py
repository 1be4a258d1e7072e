"""Programs that start one process for each GPU themselves, and how each learns where ranks meet."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
}


class Launcher(NamedTuple):
    name: str
    # Where in the command its own flags begin.
    position: int


def find(command: Sequence[str]) -> Launcher | None:
    start = 0
    if command[0] == "env":
        start = next((i for i, word in enumerate(command) if i and "=" not in word), 0)
    program, second, third = [os.path.basename(command[start]), *command[start + 1 :], "", ""][:3]
    if re.fullmatch(r"python[\d.]*", program) and second == "-m" and third in _MODULES:
        return Launcher(_MODULES[third], start + 3)
    if program in ("torchrun", "deepspeed"):
        return Launcher(program, start + 1)
    if (program, second) == ("accelerate", "launch"):
        return Launcher(program, start + 2)
    # Its model has to follow `serve` at once.
    return Launcher(program, len(command)) if (program, second) == ("vllm", "serve") else None


def rendezvous(
    launcher: Launcher, command: Sequence[str], nodes: int, gpus: int
) -> tuple[list[str], list[str]]:
    """Lines of bash to run first, and flags to insert. A flag that the user gave is not repeated."""
    processes = gpus or 1
    lines: list[str] = []
    flags: dict[str, object] = {}
    if launcher.name == "torchrun":
        # It takes these as the defaults of its flags.
        lines = [
            f"export PET_NNODES={nodes} PET_NPROC_PER_NODE={processes} PET_NODE_RANK=$NODE_RANK",
            "export PET_MASTER_ADDR=$MASTER_ADDR PET_MASTER_PORT=$MASTER_PORT",
        ]
    elif launcher.name == "accelerate":
        flags = {"--num_machines": nodes, "--num_processes": nodes * processes}
        flags |= {"--machine_rank": "$NODE_RANK", "--main_process_ip": "$MASTER_ADDR"}
        flags |= {"--main_process_port": "$MASTER_PORT"}
    elif launcher.name == "deepspeed":
        flags = {"--master_addr": "$MASTER_ADDR", "--master_port": "$MASTER_PORT"}
        if nodes > 1:
            # With --no_ssh the names in the file only count the hosts.
            lines = [
                f"hostfile=$(mktemp); seq -f 'host%g slots={processes}' {nodes} > \"$hostfile\""
            ]
            flags |= {"--hostfile": '"$hostfile"', "--node_rank": "$NODE_RANK", "--no_ssh": None}
    elif nodes > 1:
        lines = ['headless=; [ "$NODE_RANK" = 0 ] || headless=--headless']
        flags = {"--nnodes": nodes, "--node-rank": "$NODE_RANK", "--master-addr": "$MASTER_ADDR"}
        flags |= {"--master-port": "$MASTER_PORT", "$headless": None}
    given = {word.partition("=")[0].replace("-", "_") for word in command}
    kept = {flag: value for flag, value in flags.items() if flag.replace("-", "_") not in given}
    return lines, [flag if value is None else f"{flag}={value}" for flag, value in kept.items()]
