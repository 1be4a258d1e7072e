"""What only the history can tell about a plan.

The file may be an old copy or cut short, and a host's file may hold someone's edit.
"""

import contextlib
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.deploy import history
from hpcdeploy.deploy.changes import Plan
from hpcdeploy.deploy.history import Entry, PastRun
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.deploy.summary import differences
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import Document
from hpcdeploy.state.lock_hosts import admin
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import Command

# They say how one admin reaches the hosts, or how the hosts are judged, and change none.
_NOT_STATE = ("ssh", "connection", "checks", "manage")
_Settings = dict[tuple[str, ...], object]


def review(cluster: Cluster, plan: Plan, state: Snapshot | None) -> Plan:
    """Without a `state`, the plan does not come from today's file."""
    if not plan.pending:
        return plan
    runs = history.past_runs(cluster, skip=plan.unreachable)
    plan = _keeping_hand_edits(cluster, plan, runs)
    if not state or not runs:
        return plan
    with contextlib.suppress(BadInput):
        if gist := runs[-1].gist:
            before = Document(cluster.document.path, gist.file).data
            plan = replace(plan, summary=tuple(differences(before, cluster.document.data)))
    return plan.asking(
        *_omitted_sections(cluster, runs[-1]), *_undoing(cluster, state.digest, runs)
    )


def _settings(cluster: Cluster, run: PastRun) -> _Settings:
    with contextlib.suppress(BadInput):
        if run.gist:
            return _of_file(Document(cluster.document.path, run.gist.file))
    return {}


def _of_file(document: Document) -> _Settings:
    def leaves(data: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
        if isinstance(data, dict):
            for key, value in data.items():
                yield from leaves(value, (*path, key))
        elif data is not None:
            yield path, data

    return {path: value for path, value in leaves(document.data, ()) if path[0] not in _NOT_STATE}


def _omitted_sections(cluster: Cluster, latest: PastRun) -> Iterator[str]:
    """Other sections build on most, so leaving one out can change hosts though it is left alone."""
    had = dict.fromkeys(path[0] for path in _settings(cluster, latest) if len(path) > 1)
    if omitted := [name for name in had if name not in cluster.spec.model_fields_set]:
        names = ", ".join(f"`{name}`" for name in omitted)
        yield f"comes from a file that lacks the {names} of entry {latest.entry.id}"


def _undoing(cluster: Cluster, state_digest: str, runs: Sequence[PastRun]) -> Iterator[str]:
    base = _copied_from(cluster, state_digest, runs)
    later = [run.entry for run in runs if base and run.entry.id > base.id]
    # Taking back one's own failed change is how it is mended.
    undone = [
        entry
        for entry in later
        if entry.changes and (entry.status != "failed" or entry.by != admin())
    ]
    if undone:
        first = undone[0]
        more = f", and {len(undone) - 1} after it" if undone[1:] else ""
        yield f"undoes entry {first.id} of the history, by {first.by} at {first.time}{more}"


def _copied_from(cluster: Cluster, state_digest: str, runs: Sequence[PastRun]) -> Entry | None:
    """The entry that today's file goes back to, even if it has edits of its own besides."""
    today = _of_file(cluster.document)
    latest = _settings(cluster, runs[-1])
    for run in reversed(runs):
        if run.entry.state == state_digest:
            return run.entry
        then = _settings(cluster, run)
        since = [path for path in then.keys() | latest.keys() if then.get(path) != latest.get(path)]
        if then and latest and since and all(today.get(path) == then.get(path) for path in since):
            return run.entry
    return None


def _keeping_hand_edits(cluster: Cluster, plan: Plan, runs: Sequence[PastRun]) -> Plan:
    written = {digest for run in runs if run.gist for digest in run.gist.digests}
    edited_on = defaultdict(list)
    pending = []
    for item in plan.pending:
        copying = []
        for path, digest in item.overwrites.items():
            if digest not in written:
                copy = f"{state_folder(cluster)}/edited{path}.{digest[:8]}"
                copying.append(_copy(path, copy))
                edited_on[path, copy].append(item.part.host)
        pending.append(item.after(*copying) if copying else item)
    for (path, copy), hosts in edited_on.items():
        message = (
            f"{fold(hosts)}: {path} was changed outside hpcdeploy. "
            f"Before that is undone, the file is kept as {copy}."
        )
        remedy = "To keep the edit, put it in the cluster file."
        plan = plan.noting(Problem("hand-edit", message, remedy, "warning"))
    return replace(plan, pending=tuple(pending))


def _copy(path: str, copy: str) -> Command:
    source, target = shlex.quote(path), shlex.quote(copy)
    return Command(
        name=f"keep the edited {path}",
        guard=f"test -e {target}",
        script=(
            f'umask 077; mkdir -p "$(dirname {target})"\n'
            f"cat {source} > {target}.new; mv {target}.new {target}"
        ),
    )
