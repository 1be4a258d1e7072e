"""Their entry point, for the hpcdeploy command and for the copy on hosts."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from dataclasses import fields

from hpcdeploy.agent.jobs.launch import launch, mpiexec, restore_variables, take_order
from hpcdeploy.agent.jobs.site import load, usage
from hpcdeploy.agent.jobs.snapshot import Snapshot, run_in
from hpcdeploy.agent.jobs.study import Study
from hpcdeploy.agent.jobs.trial import ask, follow, tell
from hpcdeploy.agent.schedulers.direct import Direct
from hpcdeploy.agent.schedulers.interface import SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.agent.users.arguments import read, read_image_pull
from hpcdeploy.agent.users.following import job
from hpcdeploy.agent.users.images import image_pull
from hpcdeploy.agent.users.submitting import submit
from hpcdeploy.agent.users.sweeping import sweep
from hpcdeploy.agent.watch import lead, looking, node
from hpcdeploy.base.log import show_on_stderr
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.report import Report
from hpcdeploy.base.site_file import NAME

_COMMANDS = {"submit": submit, "sweep": sweep, "job": job}


def run(report: Report, arguments: list[str], prefix: str | None = None) -> None:
    given = read(arguments)
    if given.which not in _COMMANDS:
        return report.end_with(_inside_job(given))
    if given.verbose:
        show_on_stderr()
    site = load(prefix and f"{prefix}/{NAME}")
    runner = SCHEDULERS.get(site.scheduler) or Direct(site.cluster)
    try:
        _COMMANDS[given.which](report, site, runner, given)
    except SchedulerError as error:
        message = f"From {runner.title}: {error}."
        if error.unanswered:
            raise Failure(
                Problem("scheduler", message, "Try again, or tell the cluster's admin.")
            ) from None
        raise BadInput(
            Problem("refused", message, "Change the request, or ask the cluster's admin.")
        ) from None


def _inside_job(given: Namespace) -> int:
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


def main(prefix: str, arguments: list[str]) -> int:
    """On hosts."""
    report = Report.of(arguments)
    with report.catching():
        if arguments[:1] == ["image"]:
            given = read_image_pull(arguments[1:])
            image_pull(report, load(f"{prefix}/{NAME}"), given)
        else:
            run(report, arguments, prefix)
    return report.finish()
