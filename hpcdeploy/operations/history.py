"""history: the runs that changed the cluster."""

from dataclasses import dataclass, field

from hpcdeploy.agent.outcome import Outcome
from hpcdeploy.agent.problems import Problem
from hpcdeploy.deploy import history as stored
from hpcdeploy.deploy.history import Entry
from hpcdeploy.deploy.rollback import target
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.cluster import Cluster

_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class HistoryRequest:
    source: Source
    # The entry whose cluster file is wanted.
    show: int | None = None


@dataclass
class HistoryResult(Outcome):
    entries: list[Entry] = field(default_factory=list)
    file: str | None = None


def history(request: HistoryRequest, listener: Listener) -> HistoryResult:
    result = HistoryResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        result.entries = read_entries(result, cluster)
        if request.show is not None:
            result.file = stored.state_of(cluster, target(result.entries, request.show)).file
    return result


def read_entries(result: Outcome, cluster: Cluster) -> list[Entry]:
    selected_hosts(cluster, None)
    problems: list[Problem] = []
    entries = stored.entries(cluster, problems)
    result.add(problems)
    return entries


def describe(entry: Entry) -> str:
    command = entry.command
    if entry.restores:
        command += f" to {entry.restores}"
    if entry.limit:
        command += f" of {entry.limit}"
    changes = ", ".join(entry.changes[:_CHANGES_SHOWN]) or "no change"
    if more := entry.changes[_CHANGES_SHOWN:]:
        changes += f" and {len(more)} more"
    return f"{entry.id:4}  {entry.time}  {entry.status:10}  {entry.by}  {command}: {changes}"
