"""The commands that a job's script calls. They have no help, and users keep such scripts."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import fields
from typing import Any

from hpcdeploy.agent.jobs.launch import launch, mpiexec, restore_variables, take_order
from hpcdeploy.agent.jobs.site import usage
from hpcdeploy.agent.jobs.snapshot import Snapshot, run_in
from hpcdeploy.agent.jobs.study import Study
from hpcdeploy.agent.jobs.trial import ask, follow, tell
from hpcdeploy.agent.users.flag_values import whole
from hpcdeploy.agent.watch import lead, looking, node
from hpcdeploy.agent.watch.hangs import QUIET_SECONDS
from hpcdeploy.agent.watch.totals import IDLE_SECONDS


def add_commands(commands: Any) -> None:
    add = commands.add_parser("launch").add_argument
    add("--by", choices=["ssh", "qrsh", "tm"], required=True)
    add("--hosts", type=str.split, required=True)
    add("--gpus", type=whole(0), default=0)
    add("--cpus", type=whole(1))
    add("--per-node", action="store_true")
    add("--no-launcher", action="store_true")
    add("--mpi", choices=["openmpi", "mpich"])
    add("command", nargs=argparse.REMAINDER)
    commands.add_parser("ranks").add_argument("order", nargs="?")
    add = commands.add_parser("watch").add_argument
    add("--grace", type=whole(1))
    add("--requeue", action="store_true")
    add("--stall", type=whole(1))
    add("--no-launcher", action="store_true")
    add("--quiet-seconds", type=whole(1), default=QUIET_SECONDS)
    add("--idle-seconds", type=whole(1), default=IDLE_SECONDS)
    add("command", nargs=argparse.REMAINDER)
    commands.add_parser("watch-node")
    commands.add_parser("watch-look")
    add = commands.add_parser("trial").add_argument
    add("--ranks", type=int)
    add("action", choices=["ask", "follow", "tell"])
    add("study")
    add("number", type=whole(1))
    add = commands.add_parser("in-snapshot").add_argument
    add("--folder", required=True)
    add("--shared", action="store_true")
    add("command", nargs=argparse.REMAINDER)


def run(given: argparse.Namespace) -> int:
    if given.which == "watch":
        orders = lead.Orders(**{one.name: getattr(given, one.name) for one in fields(lead.Orders)})
        return lead.main(os.path.abspath(sys.argv[0]), orders, given.command)
    if given.which == "watch-node":
        return node.main()
    if given.which == "watch-look":
        return looking.main(os.path.dirname(os.path.dirname(sys.argv[0])))
    if given.which == "in-snapshot":
        return run_in(Snapshot.at(given.folder), given.command, is_alone=not given.shared)
    restore_variables()
    if given.which == "ranks":
        return take_order(given.order)
    if given.which == "launch":
        if given.mpi:
            os.execvp(
                "mpiexec",
                [
                    *mpiexec(given.mpi, given.by, given.hosts, 0 if given.per_node else given.gpus),
                    *given.command,
                ],
            )
        return launch(
            os.path.abspath(sys.argv[0]),
            given.by,
            given.hosts,
            given.gpus,
            given.cpus,
            given.command,
            given.per_node,
            given.no_launcher,
        )
    study = Study(given.study)
    if not (search := study.search()):
        raise usage(
            f"{given.study} holds no sweep.", "Start it with `hpcdeploy sweep`, without --dry-run."
        )
    if given.action == "ask":
        print(ask(study, search, given.number))
    elif given.action == "follow":
        return int(not follow(study, search, given.number, given.ranks))
    else:
        tell(study, search, given.number)
    return 0
