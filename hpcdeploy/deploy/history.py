"""The runs that changed a cluster. The controller keeps them, so every admin sees the same."""

import base64
import contextlib
import json
import posixpath
import subprocess
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from hpcdeploy.agent.probe.history import ReadState, ReadStateGists, StateGist
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import ReadFiles
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Failure, Problem, newer_format
from hpcdeploy.deploy import snapshot
from hpcdeploy.deploy.lock import ClusterLock
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.remote.ask import A, Round, Unknown, ask, unreachable_problems
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.lock_hosts import admin, lock_hosts
from hpcdeploy.state.parts import state_folder

FORMAT = 1
# `partial` is a run that missed a host, and `held` one that left a change for later to spare jobs.
Ending = Literal["done", "partial", "held", "failed"]
# Of how many states the files are compared with today's.
_RECENT = 20


class _Fields(BaseModel, defer_build=True, extra="allow"):
    """A later release may write other commands, statuses and keys."""

    format: int
    time: str
    by: str
    command: str
    # An `Ending`. It is `unfinished` from before the first change, which a killed run leaves.
    status: str
    # The digest of the desired state. A new key has none.
    state: str | None = None
    # The entry that a rollback went back to.
    restores: int | None = None
    limit: str | None = None
    changes: list[str] = []
    # The hosts that could not be reached or read.
    missed: str | None = None
    # How the cluster file differed from that of the run before, as "added node3".
    summary: list[str] = []
    # Those that had a change.
    hosts: str | None = None
    # Of the cluster file. It ends in + if the file had been edited since.
    commit: str | None = None
    # Whether it left no host with access that an earlier file had and its own lacks.
    all_retired: bool = False
    # The sudo, groups and keys that it took from users, as "users.ada.sudo".
    revoked: list[str] = []


class CommandEntry(_Fields):
    """Of a command that applies no file. Ids are given under the lock, which it does not need."""

    id: None = None


class Entry(_Fields):
    id: int

    @property
    def succeeded(self) -> bool:
        """On every host that could be reached."""
        return self.status in ("done", "partial")

    @property
    def complete(self) -> bool:
        """Whether every host that could be reached had its state afterwards."""
        return bool(self.state) and self.succeeded and not self.limit


_Kind = TypeVar("_Kind", bound=_Fields)


@dataclass(frozen=True)
class PastRun:
    entry: Entry
    # Only the recent ones have it.
    gist: StateGist | None


def pattern(cluster: Cluster) -> str:
    return f"{state_folder(cluster)}/history/*.json"


def commands_pattern(cluster: Cluster) -> str:
    return f"{state_folder(cluster)}/commands/*.json"


def _path(cluster: Cluster, number: int, suffix: str = "json") -> str:
    return f"{state_folder(cluster)}/history/{number:06}.{suffix}"


def _entry(kind: type[_Kind], path: str, text: str) -> _Kind | None:
    """None for one that is damaged."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if (found := json.loads(text)["format"]) > FORMAT:
            raise newer_format("This entry of the history", found, path)
    with contextlib.suppress(ValidationError):
        return kind.model_validate_json(text)
    return None


def _host(cluster: Cluster) -> str:
    (host, *_) = lock_hosts(cluster) or [
        (cluster.controller or next(iter(cluster.hosts.values()))).name
    ]
    return host


def _ask(cluster: Cluster, question: Question[A]) -> A:
    host = _host(cluster)
    asked = ask(cluster, {host: [question]})
    if asked.unreachable:
        raise Failure(*unreachable_problems(cluster, asked.unreachable))
    try:
        return asked.answers[host][question]
    except Unknown as error:
        raise _unreadable(host, error) from None


def _unreadable(host: str, error: Unknown) -> Failure:
    message = f"The history on {host} cannot be read: {error}."
    return Failure(
        Problem("history", message, "Restore it from a backup, or choose another entry.")
    )


def questions(cluster: Cluster) -> dict[str, Sequence[Question[Any]]]:
    """By host: those that spare `past_runs` a round trip of its own."""
    return {_host(cluster): _about_past_runs(cluster)}


def _about_past_runs(cluster: Cluster) -> tuple[ReadFiles, ReadStateGists]:
    states = f"{state_folder(cluster)}/history/*.state.gz"
    return ReadFiles(pattern(cluster)), ReadStateGists(states, _RECENT)


def past_runs(cluster: Cluster, looked: Round | None = None) -> list[PastRun]:
    """Those that have a state, the oldest first. None are known while their host is out of reach.

    `looked` is a round of this run, which may have the answers already.
    """
    host = _host(cluster)
    texts, gists = _about_past_runs(cluster)
    if looked and host in looked.unreachable:
        return []
    answers = looked.answers.get(host) if looked else None
    if not answers or gists not in answers:
        answers = ask(cluster, {host: [texts, gists]}).answers.get(host)
    if not answers:
        return []
    try:
        found = [_entry(Entry, path, text) for path, text in sorted(answers[texts].items())]
        recent = answers[gists]
    except Unknown as error:
        raise _unreadable(host, error) from None
    return [
        PastRun(entry, recent.get(_path(cluster, entry.id, "state.gz")))
        for entry in found
        if entry and entry.state
    ]


def entries(cluster: Cluster, problems: list[Problem]) -> list[Entry]:
    """The oldest first."""
    return _read(Entry, cluster, pattern(cluster), problems)


def commands(cluster: Cluster, problems: list[Problem]) -> list[CommandEntry]:
    """The oldest first."""
    return _read(CommandEntry, cluster, commands_pattern(cluster), problems)


def _read(kind: type[_Kind], cluster: Cluster, files: str, problems: list[Problem]) -> list[_Kind]:
    found = {
        path: _entry(kind, path, text)
        for path, text in sorted(_ask(cluster, ReadFiles(files)).items())
    }
    problems += [
        Problem(
            "history",
            f"{path} is damaged, and is left out.",
            "Restore it, or delete it.",
            "warning",
        )
        for path, entry in found.items()
        if not entry
    ]
    return [entry for entry in found.values() if entry]


def state_of(cluster: Cluster, entry: Entry) -> Snapshot:
    path = _path(cluster, entry.id, "state.gz")
    try:
        return snapshot.unpack(base64.b64decode(_ask(cluster, ReadState(path))))
    except ValueError as error:
        message = f"{path} cannot be used: {str(error).splitlines()[0]}."
        raise Failure(
            Problem("history", message, "Upgrade hpcdeploy, or choose another entry.")
        ) from None


def _commit(cluster: Cluster) -> str | None:
    def git(*words: str) -> str:
        command = ["git", "-C", str(cluster.folder), *words, "--", cluster.document.path.name]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    with contextlib.suppress(FileNotFoundError):
        if commit := git("log", "-1", "--format=%h"):
            return f"{commit}+" if git("diff", "--name-only", "HEAD") else commit
    return None


class Recorder:
    """Writes the entry of one run, if the host with the history holds the lock."""

    def __init__(
        self,
        cluster: Cluster,
        lock: ClusterLock,
        command: str,
        limit: str | None,
        restores: int | None,
    ) -> None:
        self._cluster = cluster
        self._lock = lock
        self._command = command
        self._limit = limit
        self._restores = restores
        self._last = _entry(Entry, *lock.last) if lock.last else None
        self.entry: Entry | None = None

    def begin(
        self,
        state: Snapshot | None,
        changes: Iterable[str],
        summary: Sequence[str] = (),
        hosts: Collection[str] = (),
    ) -> None:
        changes = list(dict.fromkeys(changes))
        if self._lock.host != lock_hosts(self._cluster)[0] or not (changes or self._is_news(state)):
            return
        last_number = posixpath.basename(self._lock.last[0])[:-5] if self._lock.last else ""
        self.entry = Entry(
            format=FORMAT,
            id=int(last_number) + 1 if last_number.isdecimal() else 1,
            time=time.strftime("%FT%TZ", time.gmtime()),
            by=admin(),
            command=self._command,
            status="unfinished",
            state=state.digest if state else None,
            restores=self._restores,
            limit=self._limit,
            changes=changes,
            summary=list(summary),
            hosts=fold(hosts) or None,
            commit=None if self._restores else _commit(self._cluster),
        )
        if state:
            self.store(
                _path(self._cluster, self.entry.id, "state.gz"), state.packed(), is_state=True
            )
        self._write(self.entry)

    def _is_news(self, state: Snapshot | None) -> bool:
        """Whether a run with no change is the first to show that its state is complete."""
        last = self._last
        if self._limit:
            return False
        if not last or not state:
            return True
        return bool(last.state) and not (last.state == state.digest and last.complete)

    def end(self, ending: Ending, missed: Collection[str] = ()) -> None:
        if self.entry:
            self.entry.status = ending
            self.entry.missed = fold(missed) or None
            self._write(self.entry)

    def _write(self, entry: Entry) -> None:
        self.store(
            _path(self._cluster, entry.id), entry.model_dump_json(indent=1).encode(), is_entry=True
        )

    def store(
        self, path: str, content: bytes, is_state: bool = False, is_entry: bool = False
    ) -> None:
        effects.changing()
        if error := self._lock.store(path, content, is_state, is_entry):
            message = f"The history on {self._lock.host} cannot be written: {error}."
            raise Failure(
                Problem("history", message, "Check its free space, and run the command again.")
            )
