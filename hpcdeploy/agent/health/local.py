"""Runs the node checks on the node itself, in a second or two."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from hpcdeploy.agent.health import expected as expectations
from hpcdeploy.agent.health import node_check
from hpcdeploy.agent.health.expected import Expected as Expected
from hpcdeploy.agent.health.node_check import Subject, node_checks
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.traits import SITE_CHECKS
from hpcdeploy.agent.health.verdict import Had, Verdict, verdicts_of
from hpcdeploy.agent.probe.command import Output, Run

_HERE = "localhost"


@dataclass(frozen=True)
class Examination:
    results: list[Result]
    verdicts: dict[str, Verdict]


def modules() -> list[str]:
    """What a program must import, to run `examine` on the `repr` of an `Expected`."""
    return [expectations.__name__, *node_check.modules()]


def questions_for(expected: Expected) -> dict[str, Run]:
    checks = (check for check in node_checks() if check.id not in expected.skip)
    return {name: run for check in checks for name, run in check.asks(expected).items()}


def examine(expected: Expected, had: Had | None = None) -> Examination:
    questions = questions_for(expected)
    # All at once, since Slurm ends a health check after 60 s.
    with ThreadPoolExecutor(len(questions) or 1) as pool:
        answers = dict(zip(questions, pool.map(_answer, questions.values())))
    return judge(expected, answers, had)


def judge(
    expected: Expected, answers: Mapping[str, Output | Exception], had: Had | None = None
) -> Examination:
    node = Subject(expected, answers.__getitem__, had or {})
    results = [
        replace(result, hosts=(_HERE,))
        for check in node_checks()
        if check.id not in expected.skip
        for result in check.findings(node)
    ]
    return Examination(results, verdicts_of(results, _HERE, node.to_remember()))


def is_waived(expected: Expected, check_id: str) -> bool:
    """Whether the cluster file turns a check off, or no longer calls for this node check."""
    if check_id.startswith("site."):
        own = {command.check for command in expected.site_commands}
        return SITE_CHECKS in expected.skip or check_id not in own
    idle = (check.id for check in node_checks() if not check.asks(expected))
    return check_id in (*expected.skip, *idle)


def _answer(question: Run) -> Output | Exception:
    try:
        return question.answer()
    except OSError as error:
        return error
