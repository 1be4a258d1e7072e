"""Refuses options that do not go together, or that the scheduler cannot honour."""

from __future__ import annotations

from hpcdeploy.agent.jobs import launchers
from hpcdeploy.agent.jobs.request import Request
from hpcdeploy.agent.jobs.site import JobSite, Software, usage
from hpcdeploy.agent.schedulers.interface import (
    AFTER_GRACE,
    Runner,
    Scheduler,
)
from hpcdeploy.base.durations import UNLIMITED

_SHORTEST_STALL = 10
# Slurm may signal a job a minute early, and the job should have started by then.
_LEAST_WORK = 70
# Slurm keeps the notice in 16 bits.
_LONGEST_GRACE = 18 * 3600


def check_options(site: JobSite, runner: Runner, request: Request, software: Software) -> None:
    queued = {
        "--partition": request.partition,
        "--account": request.account,
        "--directive": request.directives,
    }
    for flag, given in (*queued.items(), ("--qos", request.qos)):
        if given and not (runner.has_qos if flag == "--qos" else isinstance(runner, Scheduler)):
            raise usage(f"{flag} has no meaning for {runner.title}.", "Leave it out.")
    if site.scheduler == "gridengine" and (request.name or "")[:1].isdigit():
        raise usage("Grid Engine takes no --name that starts with a digit.", "Start with a letter.")
    if request.requeue and not runner.requeues:
        remedy = "Chain jobs with --after." if isinstance(runner, Scheduler) else "Leave it out."
        raise usage("--requeue needs Slurm, which this cluster does not have.", remedy)
    if request.grace and not runner.requeues:
        raise usage("--grace needs Slurm, which this cluster does not have.", "Leave it out.")
    if grace := request.seconds_to_save:
        if grace > _LONGEST_GRACE:
            raise usage("Slurm gives no more than 18 hours to save.", "Give a shorter --grace.")
        if (request.seconds or UNLIMITED) < (least := grace + AFTER_GRACE + _LEAST_WORK):
            raise usage(
                f"With {grace} s to save, the job would be told to before it has done any work.",
                f"Give --time {-(-least // 60)}m or more.",
            )
    if request.stall and not runner.requeues:
        raise usage("--stall needs Slurm, which this cluster does not have.", "Leave it out.")
    if request.stall and not _SHORTEST_STALL <= request.stall < UNLIMITED:
        raise usage("--stall is a time of 10 s or more.", "Give one such as 5m, or leave it out.")
    launcher = launchers.find(request.command) if request.nodes > 1 else None
    if launcher and not request.as_given and (why := launchers.keeps_to_one_host(launcher)):
        raise usage(
            f"The ranks of {request.nodes} hosts would never meet: {why}.",
            "Give the launcher after --, with no such flag. If you are sure, pass --per-node.",
        )
    if request.binds and not software.image:
        raise usage("--bind is for an image. An environment sees all of the host.", "Leave it out.")
    if request.mpi and not (software.may_have("openmpi") or software.may_have("mpich")):
        raise usage(
            f"--mpi needs Open MPI or MPICH, and {software} has neither.",
            "Choose another, or leave it out.",
        )
    if request.mpi and not runner.runs_mpiexec:
        raise usage(
            f"--mpi does not work under {runner.title}: mpiexec cannot start its daemons there.",
            "Leave it out.",
        )
    if request.mpi and software.image and not runner.starts_ranks:
        raise usage("Only Slurm can start MPI ranks that are inside an image.", "Use --env.")
