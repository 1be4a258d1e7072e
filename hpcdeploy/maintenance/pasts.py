"""What each host had when it last passed, from whoever keeps that."""

from collections.abc import Sequence
from dataclasses import replace

from hpcdeploy.agent.healing.questions import Pasts
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.verdict import Had, remembered
from hpcdeploy.base.problems import Problem
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.store import past
from hpcdeploy.maintenance.drains import record_keeper
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.cluster import Cluster, Host


def kept_here(cluster: Cluster) -> dict[str, Had]:
    """The past of a node that checks itself is in its record instead."""
    healed = set(cluster.healed_nodes)
    return {name: had for name, had in past.read(cluster).items() if name not in healed}


def recall(cluster: Cluster, hosts: Sequence[Host]) -> tuple[dict[str, Had], list[Problem]]:
    here = kept_here(cluster)
    if {host.name for host in hosts}.isdisjoint(cluster.healed_nodes):
        return here, []
    keeper, place = record_keeper(cluster)
    if not place.folder:
        return here, []
    question = Pasts(place.folder)
    try:
        return dict(ask(cluster, {keeper: [question]}).of(keeper)[question]) | here, []
    except Unknown as error:
        message = f"The nodes are not compared with their past: {str(error).rstrip('.')}."
        return here, [Problem("not-judged", message, f"Mend that on {keeper}.", "warning")]


def keep(survey: Survey, results: Sequence[Result], accept: bool = False) -> None:
    names = {host.name for host in survey.hosts}.difference(survey.cluster.healed_nodes)
    by_host: dict[str, list[Result]] = {name: [] for name in names}
    for result in results:
        for name in names.intersection(result.hosts):
            by_host[name].append(replace(result, hosts=(name,)))
    had = survey.evidence.record.had
    past.save(
        survey.cluster,
        {
            name: remembered(had.get(name, {}), survey.verdicts(own, name), accept)
            for name, own in by_host.items()
        },
    )
