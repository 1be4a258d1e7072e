"""Takes the hosts that failed a check out of service. Their running jobs go on."""

from collections.abc import Sequence

from hpcdeploy.agent.health.node import drain_reason
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.hostlist import fold
from hpcdeploy.agent.problems import Problem
from hpcdeploy.checks.engine.survey import Survey, reason
from hpcdeploy.remote.ask import Unknown


def culprits(results: Sequence[Result], nodes: set[str]) -> tuple[dict[str, str], list[Problem]]:
    """The nodes to drain, each with its reason; and a warning for each failure that drains nothing."""
    reasons: dict[str, str] = {}
    spared: dict[str, Problem] = {}
    tested: dict[str, set[str]] = {}
    failed: dict[str, set[str]] = {}
    for result in (result for result in results if result.status != "skip"):
        tested.setdefault(result.id, set()).update(nodes.intersection(result.hosts))
        failed.setdefault(result.id, set()).update(
            nodes.intersection(result.hosts) if result.status == "fail" else ()
        )
    for result in (
        result for result in results if result.status == "fail" and nodes.intersection(result.hosts)
    ):
        if not result.pinned or 1 < len(failed[result.id]) == len(tested[result.id]):
            why = (
                "it fails on every node that was tested"
                if result.pinned
                else "it is not pinned on single hosts"
            )
            message = f"{result.id} drains no node, because {why}."
            remedy = (
                "Look at the cluster file and the network first. "
                "You can still drain a node by hand."
            )
            spared[result.id] = Problem("not-drained", message, remedy, "warning")
        else:
            reasons = {
                host: drain_reason(result) for host in result.hosts if host in nodes
            } | reasons
    return reasons, list(spared.values())


def drain(survey: Survey, results: Sequence[Result]) -> tuple[list[str], list[Problem]]:
    """The nodes that were drained. One that is drained already keeps its reason."""
    reasons, problems = culprits(
        results, {host.name for host in survey.cluster.with_role("compute")}
    )
    found = survey.nodes() if reasons else {}
    if isinstance(found, str):
        return [], [
            *problems,
            Problem(
                "drain", f"Cannot drain {fold(reasons)}: {found}.", "Mend the scheduler first."
            ),
        ]
    names = [name for name in reasons if name in found and "drain" not in found[name].state]
    if not names or not survey.submit_host:
        return [], problems
    submit = survey.submit_host.name
    answers = survey.ask_many(
        {submit: [run for n in names for run in survey.scheduler.drain([n], reasons[n])]}
    )[submit]
    refused = {
        name: reason(a)
        for name, a in zip(names, answers, strict=True)
        if isinstance(a, Unknown) or a.code
    }
    problems += [
        Problem("drain", f"Cannot drain {n}: {why}.", "Use root, or an operator.")
        for n, why in refused.items()
    ]
    return [name for name in names if name not in refused], problems
