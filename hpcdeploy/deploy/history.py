"""The runs that changed a cluster. The controller keeps them, so every admin sees the same."""

import base64
import contextlib
import json
import time
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ValidationError

from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import ReadBytes, ReadFiles
from hpcdeploy.agent.problems import Failure, Problem, newer_format
from hpcdeploy.deploy import snapshot
from hpcdeploy.deploy.lock import Lock, admin, keepers
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.remote.ask import A, Unknown, ask, unreachable_problems
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.parts import state_folder

FORMAT = 1
Command = Literal["apply", "rollback", "rotate-key"]


class Entry(BaseModel, defer_build=True):
    format: int
    id: int
    time: str
    by: str
    command: Command
    # It is `unfinished` from before the first change, so that is what a killed run leaves.
    status: Literal["unfinished", "done", "failed"]
    # The digest of the desired state. A new key has none.
    state: str | None
    # The entry that a rollback went back to.
    restores: int | None
    limit: str | None
    changes: list[str]

    @property
    def complete(self) -> bool:
        """Whether every host that could be reached had its state afterwards."""
        return bool(self.state) and self.status == "done" and not self.limit


def pattern(cluster: Cluster) -> str:
    return f"{state_folder(cluster)}/history/*.json"


def _path(cluster: Cluster, number: int, suffix: str = "json") -> str:
    return f"{state_folder(cluster)}/history/{number:06}.{suffix}"


def _entry(path: str, text: str) -> Entry | None:
    """None for one that is damaged."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if (found := json.loads(text)["format"]) > FORMAT:
            raise newer_format("This entry of the history", found, path)
    with contextlib.suppress(ValidationError):
        return Entry.model_validate_json(text)
    return None


def _ask(cluster: Cluster, question: Question[A]) -> A:
    (keeper, *_) = keepers(cluster) or [
        (cluster.controller or next(iter(cluster.hosts.values()))).name
    ]
    asked = ask(cluster, {keeper: [question]})
    if asked.unreachable:
        raise Failure(*unreachable_problems(cluster, asked.unreachable))
    try:
        return asked.answers[keeper][question]
    except Unknown as error:
        message = f"The history on {keeper} cannot be read: {error}."
        raise Failure(
            Problem("history", message, "Restore it from a backup, or choose another entry.")
        ) from None


def entries(cluster: Cluster, problems: list[Problem]) -> list[Entry]:
    """The oldest first."""
    found = {
        path: _entry(path, text)
        for path, text in sorted(_ask(cluster, ReadFiles(pattern(cluster))).items())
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
        return snapshot.unpack(base64.b64decode(_ask(cluster, ReadBytes(path))))
    except ValueError as error:
        message = f"{path} cannot be used: {str(error).splitlines()[0]}."
        raise Failure(
            Problem("history", message, "Upgrade hpcdeploy, or choose another entry.")
        ) from None


class Recorder:
    """Writes the entry of one run."""

    def __init__(
        self,
        cluster: Cluster,
        lock: Lock,
        command: Command,
        limit: str | None,
        restores: int | None,
    ) -> None:
        self._cluster, self._lock = cluster, lock
        self._fields = {
            "format": FORMAT,
            "by": admin(),
            "command": command,
            "limit": limit,
            "restores": restores,
        }
        self._last = _entry(*lock.last) if lock.last else None
        self.entry: Entry | None = None

    def begin(self, state: Snapshot | None, changes: Iterable[str]) -> None:
        """A run with no change gets an entry only if it shows that a state is complete, and none
        said so before.
        """
        changes, last = list(dict.fromkeys(changes)), self._last
        known = (
            last and state and (not last.state or (last.state == state.digest and last.complete))
        )
        if self._lock.host != keepers(self._cluster)[0] or (
            not changes and (known or self._fields["limit"])
        ):
            return
        name = self._lock.last[0].rpartition("/")[2].partition(".")[0] if self._lock.last else ""
        place = {
            "id": int(name) + 1 if name.isdecimal() else 1,
            "time": time.strftime("%FT%TZ", time.gmtime()),
        }
        what = {"status": "unfinished", "state": state and state.digest, "changes": changes}
        self.entry = Entry.model_validate({**self._fields, **place, **what})
        if state:
            self._store(_path(self._cluster, self.entry.id, "state.gz"), state.packed())
        self._store(
            _path(self._cluster, self.entry.id), self.entry.model_dump_json(indent=1).encode()
        )

    def end(self, done: bool) -> None:
        if self.entry:
            self.entry.status = "done" if done else "failed"
            self._store(
                _path(self._cluster, self.entry.id), self.entry.model_dump_json(indent=1).encode()
            )

    def _store(self, path: str, content: bytes) -> None:
        if error := self._lock.store(path, content):
            message = f"The history on {self._lock.host} cannot be written: {error}."
            raise Failure(
                Problem("history", message, "Check its free space, and run the command again.")
            )
