"""The site's own checks, from `extras`."""

from collections.abc import Iterator

from hpcdeploy.agent.health import site_checks
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.components import extras


@check("site.checks")
def own(survey: Survey) -> Iterator[Result]:
    questions: dict[str, dict[str, Run]] = {}
    for host in survey.hosts:
        for check_id, line in extras.site_checks(survey.cluster, host).items():
            questions.setdefault(check_id, {})[host.name] = site_checks.command(line)
    for check_id, by_host in questions.items():
        answers = survey.recorded(check_id, by_host)
        yield from survey.judge(
            check_id,
            answers,
            lambda _, output, own=check_id: site_checks.judge(own, output),  # type: ignore[misc]
        )
