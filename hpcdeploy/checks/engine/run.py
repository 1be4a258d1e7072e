"""Runs the checks that a record asks for, on hosts or on saved evidence."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from hpcdeploy.agent.health.node_check import AnswerLost, for_want_of_an_answer
from hpcdeploy.agent.health.result import Result, completed, not_judged
from hpcdeploy.agent.health.verdict import Had
from hpcdeploy.base.hostlist import natural
from hpcdeploy.base.problems import BadInput
from hpcdeploy.checks.engine.registry import GROUPS, LEVELS, Check, all_checks
from hpcdeploy.checks.engine.survey import TIME_LIMIT, Survey
from hpcdeploy.checks.store.evidence import Evidence, StoredEvidence
from hpcdeploy.spec.cluster import Cluster, Host


def run_checks(
    cluster: Cluster,
    selected: Sequence[Host],
    evidence: Evidence,
    doing: Callable[[str], None],
    seconds: float = TIME_LIMIT,
    checkpoint: Callable[[], None] = lambda: None,
    had: Mapping[str, Had] | None = None,
) -> tuple[Survey, list[Result]]:
    """`had` is what each host had when it last passed. Saved evidence has its own."""
    record = evidence.record
    if had and not evidence.saved_in:
        record.had = {host.name: dict(had[host.name]) for host in selected if host.name in had}
    chosen = [check for check in _chosen(record) if check.scheduler in (None, cluster.scheduler)]
    live = [check for check in chosen if not turned_off(cluster, check)]
    survey = Survey(
        cluster,
        selected,
        evidence,
        facts=[fact for check in live for fact in check.facts],
        node_checks=[check.on_node for check in live if check.on_node],
        seconds=seconds,
    )
    survey.doing = doing
    survey.checkpoint = checkpoint
    results: list[Result] = []
    for check in chosen:
        doing(f"Checking {check.id}")
        results += (completed(one, check.id, check.traits) for one in _run(survey, check))
    results += _silent(record.only, results)
    return survey, [_tidy(result) for result in results]


def turned_off(cluster: Cluster, check: Check) -> str | None:
    """The cluster file's reason."""
    overrides = (cluster.spec.checks.get(name or "") for name in (check.id, check.part_of))
    return next((override.skip for override in overrides if override and override.skip), None)


def stems(check_id: str) -> list[str]:
    """What `--only` may name it by: `net`, `net.mtu` and `net.mtu.path`."""
    words = check_id.split(".")
    own = [".".join(words[:end]) for end in range(1, len(words) + 1)]
    return [*own, "site.checks"] if words[0] == "site" else own


def selectable() -> list[str]:
    return list(dict.fromkeys([*GROUPS, *(stem for one in all_checks() for stem in stems(one))]))


def _chosen(record: StoredEvidence) -> list[Check]:
    """A check that is named runs at any level."""
    levels = LEVELS[: LEVELS.index(record.level) + 1]
    named = {"host.reachable", *record.only}
    return [
        check
        for check in all_checks().values()
        if check.id in named
        or (check.level in levels and (not record.only or named.intersection(stems(check.id))))
    ]


def _run(survey: Survey, check: Check) -> list[Result]:
    if why := turned_off(survey.cluster, check):
        return [not_judged(why)]
    results: list[Result] = []
    try:
        for result in check.run(survey):
            results.append(result)
    except BadInput:
        raise
    except Exception as error:
        results.append(for_want_of_an_answer(error))
    return [*results, *_lost_failures(survey.evidence, check, results)]


def _lost_failures(evidence: Evidence, check: Check, results: Sequence[Result]) -> Iterator[Result]:
    """A host that failed must not drop out of saved evidence without a word."""
    if not evidence.saved_in:
        if failures := [(one.id, list(one.hosts)) for one in results if one.status == "fail"]:
            evidence.record.failed[check.id] = failures
        return
    heard = {
        (one.id, host)
        for one in results
        if one.status != "skip" or one.incomplete
        for host in one.hosts
    }
    message = "Not judged: it failed in that run, and the evidence no longer shows it."
    for own_id, hosts in evidence.record.failed.get(check.id, ()):
        if lost := tuple(host for host in hosts if (own_id, host) not in heard):
            yield replace(
                for_want_of_an_answer(AnswerLost()), id=own_id, hosts=lost, message=message
            )


def _silent(asked: Iterable[str], results: Sequence[Result]) -> list[Result]:
    """What was asked for by name and has nothing to say must not pass in silence."""
    heard = {name for result in results for name in stems(result.id)}
    known = selectable()
    unneeded = "Nothing in the cluster file calls for it at this level."
    # Evidence that another release saved may name one.
    unknown = "This release of hpcdeploy has no such check."
    return [
        replace(not_judged(unneeded if name in known else unknown), id=name)
        for name in asked
        if name not in heard
    ]


def _tidy(result: Result) -> Result:
    """A host may say anything, and no terminal or XML parser is to act on it."""
    message = "".join(letter if letter.isprintable() else " " for letter in result.message)
    return replace(result, hosts=tuple(sorted(result.hosts, key=natural)), message=message)
