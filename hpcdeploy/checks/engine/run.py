"""Runs the checks that a record asks for, on hosts or on saved evidence."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from hpcdeploy.agent.health.result import Result, folded
from hpcdeploy.base.hostlist import natural
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.checks.engine.registry import GROUPS, LEVELS, Check, all_checks
from hpcdeploy.checks.engine.survey import TIME_LIMIT, Survey
from hpcdeploy.checks.store.evidence import Evidence, NotRecorded, StoredEvidence
from hpcdeploy.spec.cluster import Cluster, Host


def run_checks(
    cluster: Cluster,
    selected: Sequence[Host],
    evidence: Evidence,
    doing: Callable[[str], None],
    seconds: float = TIME_LIMIT,
    checkpoint: Callable[[], None] = lambda: None,
) -> tuple[Survey, list[Result]]:
    chosen = [c for c in _chosen(evidence.record) if c.scheduler in (None, cluster.scheduler)]
    facts = [fact for check in chosen for fact in check.facts]
    survey = Survey(cluster, selected, evidence, facts, seconds)
    survey.doing = doing
    survey.checkpoint = checkpoint
    results = list(_reachable(survey))
    for check in chosen:
        doing(f"Checking {check.id}")
        results += _run(survey, check)
    results += _silent(evidence.record.only, results)
    return survey, [_tidy(result) for result in results]


def _stems(check_id: str) -> list[str]:
    """What `--only` may name it by: `net`, `net.mtu` and `net.mtu.path`."""
    words = check_id.split(".")
    return [".".join(words[:end]) for end in range(1, len(words) + 1)]


def selectable() -> list[str]:
    ids = ("host.reachable", *all_checks())
    return list(dict.fromkeys([*GROUPS, *(stem for one in ids for stem in _stems(one))]))


def _chosen(record: StoredEvidence) -> list[Check]:
    """A check that is named runs at any level."""
    levels = LEVELS[: LEVELS.index(record.level) + 1]
    return [
        check
        for check in all_checks().values()
        if check.id in record.only
        or (check.level in levels and (not record.only or {*record.only} & {*_stems(check.id)}))
    ]


def _reachable(survey: Survey) -> Iterator[Result]:
    reached = Result("host.reachable", "pass", (), "Reachable.")
    results = {host.name: reached for host in survey.hosts}
    remedy = "Check that the host is up and that ssh reaches it."
    for name, why in survey.unreachable.items():
        message = f"Not reachable: {why.rstrip('.')}."
        results[name] = Result("host.reachable", "fail", (), message, remedy=remedy)
    return folded(results)


def _run(survey: Survey, check: Check) -> Iterator[Result]:
    override = survey.cluster.spec.checks.get(check.id)
    if override and override.skip:
        yield Result(check.id, "skip", (), override.skip)
        return
    try:
        yield from check.run(survey)
    except NotRecorded:
        yield Result(check.id, "skip", (), "The evidence does not hold what this needs.")
    except (KeyError, IndexError, TypeError, ValueError) as error:
        if not (path := survey.evidence.saved_in):
            raise
        message = f"It does not fit the cluster file, or was edited ({error!r})."
        remedy = "Give both as they were then."
        problem = Problem("bad-evidence", message, remedy, file=str(path), path=check.id)
        raise BadInput(problem) from None


def _silent(asked: Iterable[str], results: Sequence[Result]) -> list[Result]:
    """What was asked for by name and has nothing to say must not pass in silence."""
    heard = {name for result in results for name in _stems(result.id)}
    known = selectable()
    unneeded = "Nothing in the cluster file calls for it at this level."
    # Evidence that another release saved may name one.
    unknown = "This release of hpcdeploy has no such check."
    return [
        Result(name, "skip", (), unneeded if name in known else unknown)
        for name in asked
        if name not in heard
    ]


def _tidy(result: Result) -> Result:
    """A host may say anything, and no terminal or XML parser is to act on it."""
    message = "".join(letter if letter.isprintable() else " " for letter in result.message)
    return replace(result, hosts=tuple(sorted(result.hosts, key=natural)), message=message)
