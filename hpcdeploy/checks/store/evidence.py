"""What the hosts said, kept so that it can be judged again without them.

Each piece has a name that says what it is, and not how it was got. A later version can then ask in
another way, and still read what an earlier one saved. The fields of the types that are kept are
therefore part of a stored format: add one only with a default, and rename none.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from hpcdeploy.agent.health.node_check import NotRecorded
from hpcdeploy.base.problems import BadInput, Problem, newer_format
from hpcdeploy.remote.ask import Unknown, adapter
from hpcdeploy.spec.text import read_text

MAX_BYTES = 512 * 2**20
Level = Literal["quick", "full", "burn-in"]
T = TypeVar("T")


class StoredEvidence(BaseModel):
    """The stored form. It holds answers only, and never the scripts, which may have the site's
    variables in them.
    """

    format: Literal[1]
    cluster: str
    time: float = Field(default_factory=time.time)
    level: Level
    only: list[str]
    user: str | None
    hosts: list[str]
    python: str | None = Field(default=None, exclude=True)
    burn_seconds: float = 3600
    pieces: dict[str, Any] = {}
    # What each host had when it last passed, before this run.
    had: dict[str, dict[str, str]] = {}
    # For each node that was known to be out, the checks whose failure was no surprise.
    expected_failures: dict[str, list[str]] = {}
    # For each check, the id and the hosts of each failure.
    failed: dict[str, list[tuple[str, list[str]]]] = {}


def read(path: Path) -> StoredEvidence:
    remedy = "Give a file that `hpcdeploy validate` saved."
    try:
        return StoredEvidence.model_validate_json(read_text(path, remedy, MAX_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",) and isinstance(first["input"], int):
            raise newer_format("The evidence", first["input"], str(path)) from None
        where = ".".join(map(str, first["loc"])) or None
        raise BadInput(
            Problem("bad-evidence", f"{first['msg']}.", remedy, file=str(path), path=where)
        ) from None


class Evidence:
    def __init__(self, record: StoredEvidence, saved_in: Path | None = None) -> None:
        self.record = record
        self.saved_in = saved_in
        self._read: dict[str, Any] = {}

    def can_give(self, name: str) -> bool:
        return not self.saved_in or name in self.record.pieces

    def keep(self, name: str, kind: type[T], gather: Callable[[], T]) -> T:
        """What `gather` gives, once in a run; or what it gave, when the evidence is a saved one."""
        if not self.can_give(name):
            raise NotRecorded(name)
        if name not in self.record.pieces:
            self.record.pieces[name] = adapter(kind).dump_python(gather(), mode="json")
        if name not in self._read:
            # Read back even when fresh, so that a run and its replay judge the very same values.
            self._read[name] = self._parse(name, kind, self.record.pieces[name])
        kept: T = self._read[name]
        return kept

    def answers(
        self,
        name: str,
        kind: type[T],
        hosts: Iterable[str],
        gather: Callable[[list[str]], Mapping[str, T | Unknown]],
    ) -> dict[str, T | Unknown]:
        """The same for one answer from each host. `gather` is given those that have yet to answer.

        Saved evidence may lack some.
        """
        if not self.can_give(name):
            raise NotRecorded(name)
        replies = self._parse(name, dict[str, dict[str, Any]], self.record.pieces.get(name, {}))
        hosts = list(hosts)
        if not self.saved_in and (missing := [host for host in hosts if host not in replies]):
            for host, answer in gather(missing).items():
                if isinstance(answer, Unknown):
                    replies[host] = {"error": str(answer)}
                else:
                    replies[host] = {"value": adapter(kind).dump_python(answer, mode="json")}
            self.record.pieces[name] = replies
        return {
            host: Unknown(replies[host]["error"])
            if "error" in replies[host]
            else self._parse(name, kind, replies[host].get("value"))
            for host in hosts
            if host in replies
        }

    def _parse(self, name: str, kind: type[T], stored: Any) -> T:
        try:
            value: T = adapter(kind).validate_python(stored)
        except ValidationError as error:
            message = f"{error.errors()[0]['msg']}."
            remedy = "Give the file as `hpcdeploy validate` saved it."
            raise BadInput(
                Problem("bad-evidence", message, remedy, file=str(self.saved_in), path=name)
            ) from None
        return value
