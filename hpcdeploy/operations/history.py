"""history: the runs that changed the cluster."""

import difflib
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy import history as stored
from hpcdeploy.deploy.history import CommandEntry, Entry
from hpcdeploy.deploy.rollback import target
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import moment, selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import words

_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class HistoryRequest:
    source: Source
    # The entry whose cluster file is wanted.
    show: int | None = None
    since: str | None = None
    # The entry whose file is to be compared with that of the run before.
    diff: int | None = None


@dataclass
class HistoryResult(Outcome):
    entries: list[Entry | CommandEntry] = field(default_factory=list)
    file: str | None = None
    diff: str | None = None


def history(request: HistoryRequest, listener: Listener) -> HistoryResult:
    result = HistoryResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        runs = read_entries(result, cluster)
        problems: list[Problem] = []
        kinds: list[Sequence[Entry | CommandEntry]] = [runs, stored.commands(cluster, problems)]
        result.add(problems)
        result.entries = list(heapq.merge(*kinds, key=lambda entry: entry.time))
        if request.show is not None:
            result.file = stored.state_of(cluster, target(runs, request.show)).file
        if request.diff is not None:
            result.diff = _diff(cluster, runs, target(runs, request.diff))
        if request.since:
            start = timestamp(moment("--since", request.since))
            result.entries = [entry for entry in result.entries if entry.time >= start]
    return result


def _diff(cluster: Cluster, entries: list[Entry], entry: Entry) -> str:
    earlier = [other for other in entries if other.id < entry.id and other.state][-1:]
    old = stored.state_of(cluster, earlier[0]).file if earlier else ""
    names = (f"entry {earlier[0].id}" if earlier else "nothing", f"entry {entry.id}")
    new = stored.state_of(cluster, entry).file
    return "\n".join(difflib.unified_diff(old.splitlines(), new.splitlines(), *names, lineterm=""))


def read_entries(result: Outcome, cluster: Cluster) -> list[Entry]:
    selected_hosts(cluster, None)
    problems: list[Problem] = []
    entries = stored.entries(cluster, problems)
    result.add(problems)
    return entries


def describe(entry: Entry | CommandEntry, separator: str = " ") -> str:
    """`separator` comes before what the run did."""
    command = entry.command
    if entry.restores:
        command += f" to {entry.restores}"
    if entry.limit:
        command += f" of {entry.limit}"
    what = words.listing(entry.summary, _CHANGES_SHOWN)
    if entry.changes and not what:
        what = f"changed {words.things(entry.changes)}"
        if len(entry.changes) > _CHANGES_SHOWN:
            what = f"changed {len(entry.changes)} files, packages and settings"
    if entry.id and not what:
        what = "no change"
    if not what.isprintable():
        what = repr(what)
    notes = {"on": entry.hosts, "missed": entry.missed, "commit": entry.commit}
    rest = "; ".join(f"{label} {text}" for label, text in notes.items() if text)
    status = "postponed" if entry.status == "held" else entry.status
    line = f"{entry.id or '-':>4}  {entry.time}  {status:10}  {entry.by}  {command}"
    if what:
        line += f":{separator}{what}"
    return f"{line} ({rest})" if rest else line
