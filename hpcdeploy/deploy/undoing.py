"""What only the history can tell about a plan.

The file may be an old copy or cut short, and a host's file may hold someone's edit.
"""

import contextlib
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from hpcdeploy.base.hostlist import brief, fold
from hpcdeploy.base.problems import BadInput, Problem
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
_LISTS_OF_ACCESS = ("groups", "ssh_keys", "allow_groups", "scrapers")


def review(cluster: Cluster, plan: Plan, state: Snapshot | None, runs: Sequence[PastRun]) -> Plan:
    """Without a `state`, the plan does not come from today's file."""
    if not plan.pending:
        return plan
    plan = _keeping_hand_edits(cluster, plan, runs)
    if not runs:
        return plan
    if not state:
        changes_users = any(item.part.component == "users" for item in plan.pending)
        return plan.asking(*_granting_again(cluster, runs)) if changes_users else plan
    with contextlib.suppress(BadInput):
        if gist := runs[-1].gist:
            before = Document(cluster.document.path, gist.file).data
            plan = replace(plan, summary=tuple(differences(before, cluster.document.data)))
    today = _of_file(cluster.document)
    latest = _settings(cluster, runs[-1])
    revoked = [_label(path) for path in latest if _is_grant(path) and path not in today]
    return replace(plan, revoked=tuple(revoked)).asking(
        *_omitted_sections(cluster, runs[-1]), *_undoing(cluster, state.digest, runs)
    )


def _settings(cluster: Cluster, run: PastRun) -> _Settings:
    return _of_text(cluster.document.path, run.gist.file) if run.gist else {}


@lru_cache(32)
def _of_text(path: Path, text: str) -> _Settings:
    with contextlib.suppress(BadInput):
        return _of_file(Document(path, text))
    return {}


def _of_file(document: Document) -> _Settings:
    def leaves(data: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
        if isinstance(data, dict):
            for key, value in data.items():
                yield from leaves(value, (*path, key))
        elif data is None:
            return
        elif _is_grant(path) and path[-1] == "sudo":
            # As a file may write it.
            if str(data).lower() in ("true", "yes", "on", "t", "y", "1"):
                yield path, True
        elif path[-1] in _LISTS_OF_ACCESS and len(path) > 1:
            # One by one, since each can be given or taken alone. A key's comment does not count.
            for item in map(str, data if isinstance(data, list) else [data]):
                body = next((word for word in item.split() if word.startswith("AAAA")), None)
                yield (*path, body[-12:] if body else item), True
        else:
            yield path, data

    return {path: value for path, value in leaves(document.data, ()) if path[0] not in _NOT_STATE}


def _is_grant(path: tuple[str, ...]) -> bool:
    return path[:1] == ("users",) and path[2:3] in (("sudo",), ("groups",), ("ssh_keys",))


def _label(path: tuple[str, ...]) -> str:
    return ".".join(path)


def _omitted_sections(cluster: Cluster, latest: PastRun) -> Iterator[str]:
    """Other sections build on most, so leaving one out can change hosts though it is left alone."""
    had = dict.fromkeys(path[0] for path in _settings(cluster, latest) if len(path) > 1)
    if omitted := [name for name in had if name not in cluster.spec.model_fields_set]:
        names = ", ".join(f"`{name}`" for name in omitted)
        yield f"comes from a file that lacks the {names} of entry {latest.entry.id}"


def _undoing(cluster: Cluster, state_digest: str, runs: Sequence[PastRun]) -> Iterator[str]:
    base = _copied_from(cluster, state_digest, runs)
    later = [run.entry for run in runs if base and run.entry.id > base.id]
    said: dict[int, str] = {}
    if undone := list(filter(_counts, later)):
        more = f", and {len(undone) - 1} after it" if undone[1:] else ""
        said[undone[0].id] = f"{_undoes(undone[0])}{more}"
    for entry, paths in _undone_settings(cluster, runs):
        # Where the whole entry is undone, only access that comes back is named.
        if named := [path for path in paths if entry not in later or _is_grant(path)]:
            start = f"{said[entry.id]}, also" if entry.id in said else f"{_undoes(entry)},"
            said[entry.id] = f"{start} in {brief([_label(path) for path in named])}"
    yield from said.values()


def _granting_again(cluster: Cluster, runs: Sequence[PastRun]) -> Iterator[str]:
    """For a rollback, which is meant to undo, but may not be meant to give access back."""
    today = _of_file(cluster.document)
    for entry, paths in _undone_settings(cluster, runs):
        if given := [_label(path) for path in paths if _is_grant(path) and path in today]:
            yield f"{_undoes(entry)}, in {brief(given)}"


def _counts(entry: Entry) -> bool:
    """Taking back one's own failed change is how it is mended."""
    return bool(entry.changes) and (entry.status != "failed" or entry.by != admin())


def _undoes(entry: Entry) -> str:
    return f"undoes entry {entry.id} of the history, by {entry.by} at {entry.time}"


def _undone_settings(
    cluster: Cluster, runs: Sequence[PastRun]
) -> Iterator[tuple[Entry, list[tuple[str, ...]]]]:
    """Each setting that today's file puts back as it was, with the entry that changed it."""
    today = _of_file(cluster.document)
    latest = _settings(cluster, runs[-1])
    edited = {path for path in today.keys() | latest.keys() if today.get(path) != latest.get(path)}
    for index in range(len(runs) - 1, 0, -1):
        entry = runs[index].entry
        before = _settings(cluster, runs[index - 1]) if edited else {}
        after = _settings(cluster, runs[index]) if before else {}
        back = {
            path
            for path in edited
            if after and before.get(path) == today.get(path) != after.get(path)
        }
        # To delete a line that one has added oneself is an everyday edit, unless it limits access.
        if entry.by == admin():
            back = {path for path in back if path in today or _limits_access(path)}
        # Only the recent entries' files are read, but every entry lists what it revoked.
        back |= {path for path in edited if path in today and _label(path) in entry.revoked}
        edited -= back
        if back and (_counts(entry) or any(_is_grant(path) and path in today for path in back)):
            yield entry, sorted(back)


def _limits_access(path: tuple[str, ...]) -> bool:
    return path[-1] == "expires" or "allow_groups" in path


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
        # It need not be an edit: a run that was cut short leaves the site's file, as ours.
        message = (
            f"{fold(hosts)}: {path} has text that hpcdeploy did not write. "
            f"Before it is replaced, the file is kept as {copy}."
        )
        remedy = "If you need that text, put it in the cluster file."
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
