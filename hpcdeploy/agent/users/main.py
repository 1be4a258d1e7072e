"""Their entry point, for the hpcdeploy command and for the copy on hosts."""

from __future__ import annotations

from hpcdeploy.agent.jobs.site import load
from hpcdeploy.agent.schedulers.direct import Direct
from hpcdeploy.agent.schedulers.interface import SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.agent.users import inside_job
from hpcdeploy.agent.users.arguments import read, read_image_pull
from hpcdeploy.agent.users.following import job
from hpcdeploy.agent.users.images import image_pull
from hpcdeploy.agent.users.submitting import submit
from hpcdeploy.agent.users.sweeping import sweep
from hpcdeploy.base.log import show_on_stderr
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.report import Report
from hpcdeploy.base.site_file import NAME

_COMMANDS = {"submit": submit, "sweep": sweep, "job": job}


def run(report: Report, arguments: list[str], prefix: str | None = None) -> None:
    given = read(arguments)
    if given.which not in _COMMANDS:
        return report.end_with(inside_job.run(given))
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
