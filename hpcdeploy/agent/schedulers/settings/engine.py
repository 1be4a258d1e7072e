"""Makes a scheduler's objects match a list, and takes back only what it did itself."""

from __future__ import annotations

import base64
import json
import os
import re
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.agent.schedulers.interface import SchedulerError

FORMAT = 1
# Attributes by object. An object is named by its kind and its name, as `queue batch`.
Objects = dict[str, dict[str, str]]


class Store(ABC):
    @abstractmethod
    def read(self, names: Collection[str]) -> Objects:
        """At least those of them that exist. An attribute that is not set is left out."""

    @abstractmethod
    def create(self, name: str, attributes: Mapping[str, str]) -> None:
        """With only those of the attributes that it cannot be without."""

    @abstractmethod
    def change(self, name: str, attributes: Mapping[str, str | None]) -> None:
        """None unsets one."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def needs_server(self, attribute: str) -> bool:
        """Whether it can only be set once the scheduler has started."""
        return False

    def closing(self, name: str, wanted: Collection[str]) -> dict[str, str] | None:
        """If jobs keep it from being deleted: the attributes that let no more of them in."""
        return None

    def loss(self, name: str) -> str | None:
        """What goes with it that no file can bring back. It goes on from "The plan"."""
        return None

    def title(self, name: str) -> str | None:
        """The object in the cluster file's words. None if nobody needs to see it come or go."""
        return name

    def key(self, attribute: str) -> str:
        """The attribute in the cluster file's words."""
        return attribute

    def value(self, attribute: str, value: str) -> str:
        return value


def _plain(value: str | None) -> list[str]:
    return sorted(re.findall(r"[^\s,]+", (value or "").lower()))


class DamagedRecord(Exception):
    pass


class Reconciler:
    """Its record says which objects it made, and for each attribute that it set what was there
    before.

    The record is written ahead of each change, so that a killed run leaves nothing that it does not
    know for its own.
    """

    def __init__(self, store: Store, folder: Path, wanted: Objects) -> None:
        self._store = store
        self._path = folder / "record.json"
        self._wanted = dict(wanted)
        empty: dict[str, Any] = {"format": FORMAT, "made": [], "before": {}, "shown": {}}
        try:
            stored = json.loads(self._path.read_bytes()) if self._path.exists() else empty
            self._record = {**stored, **{key: stored[key] for key in empty}}
        except (ValueError, LookupError, TypeError):
            raise DamagedRecord(
                f"{self._path} is damaged. Delete it, apply again, "
                "and remove by hand what the cluster file no longer declares"
            ) from None
        if self._record["format"] != FORMAT:
            raise SchedulerError(f"{self._path} was written by a newer hpcdeploy")
        self._found: Objects = {}
        # Those that are to go, and still have jobs.
        self._closing: list[str] = []

    def read(self) -> None:
        record = self._record
        self._found = self._store.read({*self._wanted, *record["made"], *record["before"]})
        declared = set(self._wanted)
        for name in self._gone():
            closed = self._store.closing(name, declared) if name in self._found else None
            if closed is not None:
                found = self._found[name]
                as_it_is = {
                    key: found[key] for key in record["before"].get(name, {}) if key in found
                }
                self._wanted[name] = as_it_is | closed
                self._closing.append(name)

    def _save(self) -> None:
        with open(self._path.with_suffix(".new"), "w") as file:
            json.dump(self._record, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(self._path.with_suffix(".new"), self._path)

    def _changes(self, name: str) -> dict[str, str | None]:
        found, shown = self._found[name], self._record["shown"].get(name, {})
        wanted = {**self._record["before"].get(name, {}), **self._wanted.get(name, {})}
        return {
            key: value
            for key, value in wanted.items()
            if _plain(found.get(key)) != _plain(value) and shown.get(key) != [value, found.get(key)]
        }

    def _gone(self) -> list[str]:
        return [name for name in reversed(self._record["made"]) if name not in self._wanted]

    def _kept(self) -> list[str]:
        """Also those that were there first, and are to get their own values back."""
        released = (
            name
            for name in self._record["before"]
            if name in self._found and name not in self._record["made"]
        )
        return list(dict.fromkeys([*self._wanted, *released]))

    def differences(self, late: bool) -> Iterator[str]:
        """With `late` the attributes that need the scheduler to run, and without it all else."""
        store = self._store
        for name in self._kept():
            title = store.title(name)
            is_new = name not in self._found
            changes = self._wanted[name] if is_new else self._changes(name)
            said = [
                self._said(name, key, value)
                for key, value in changes.items()
                if late == bool(value and store.needs_server(key))
            ]
            if name in self._closing:
                if said:
                    yield f"close {title}, which goes at an `apply` after its jobs have ended"
                    yield from self._loss(name)
            elif is_new and not late:
                if title:
                    again = " again, with no usage" if name in self._record.get("lost", ()) else ""
                    yield f"create {title}{again}{': ' if said else ''}{', '.join(said)}"
            else:
                yield from (f"{title or name}: {change}" for change in said)
        for name in self._gone():
            if name in self._found and not late and store.title(name):
                yield f"remove {store.title(name)}"
                yield from self._loss(name)

    def unread(self, late: bool, why: str) -> Iterator[str]:
        """What the record alone can tell, while the scheduler does not answer."""
        if not self._record["made"]:
            yield from self.differences(late)
            return
        yield f"cannot be read now: {why}"
        for name in self._gone():
            yield from self._loss(name)

    def _said(self, name: str, key: str, value: str | None) -> str:
        store = self._store
        new = store.value(key, value) if value else "unset"
        if name not in self._found:
            return f"{store.key(key)} {new}"
        old = self._found[name].get(key)
        return f"{store.key(key)} {store.value(key, old) if old else 'unset'} -> {new}"

    def _loss(self, name: str) -> Iterator[str]:
        if loss := self._store.loss(name):
            yield GuardAnswer(consequences=(loss,)).printed()

    def reconcile(self, early: bool) -> None:
        record, store = self._record, self._store
        if missing := [name for name in self._wanted if name not in self._found]:
            record["made"] = list(dict.fromkeys([*record["made"], *missing]))
            self._save()
            for name in missing:
                store.create(name, self._wanted[name])
            self._found = store.read(self._kept() + self._gone())
        if lost := [name for name in self._wanted if name not in self._found]:
            raise SchedulerError(f"{lost[0]} was created, and is not listed under that name")
        changes = {
            name: {
                key: value
                for key, value in self._changes(name).items()
                if not (early and value and store.needs_server(key))
            }
            for name in self._kept()
        }
        for name, own in changes.items():
            record["before"][name] = {key: self._found[name].get(key) for key in own} | record[
                "before"
            ].get(name, {})
        self._save()
        for name, own in changes.items():
            if own:
                store.change(name, own)
        self._note(changes, store.read(list(changes)))
        for name in self._gone():
            if name in self._found:
                if store.loss(name):
                    record["lost"] = sorted({*record.get("lost", ()), name})
                store.delete(name)
            record["made"].remove(name)
            record["before"].pop(name, None)
            self._save()

    def _note(self, changes: Mapping[str, Mapping[str, str | None]], after: Objects) -> None:
        """A scheduler may show a value in other words than it was given in, as 3600 for 1:00:00."""
        for name, own in changes.items():
            for key, value in own.items():
                if (now := after[name].get(key)) and _plain(now) != _plain(value):
                    self._record["shown"].setdefault(name, {})[key] = [value, now]
            before = self._record["before"].pop(name)
            if held := {
                key: value for key, value in before.items() if key in self._wanted.get(name, {})
            }:
                self._record["before"][name] = held
        self._save()


def _check(reconciler: Reconciler, late: bool) -> int:
    try:
        reconciler.read()
    except SchedulerError as error:
        print(*reconciler.unread(late, str(error)), sep="\n")
        return 1
    lines = list(reconciler.differences(late))
    print(*lines, sep="\n")
    return int(bool(lines))


def main(store: Store, arguments: list[str]) -> int:
    """`check FOLDER WANTED` is a guard, and `apply` its script.

    A plan is made before the files are written, so the guard is given what wanted.json is to hold.
    `--early` leaves out what needs the scheduler to run, and `--late` checks that alone.
    """
    try:
        if arguments[0] == "check":
            wanted = json.loads(zlib.decompress(base64.b64decode(arguments[2])))["objects"]
            return _check(Reconciler(store, Path(arguments[1]), wanted), "--late" in arguments)
        folder = Path(sys.argv[0]).parent
        reconciler = Reconciler(
            store, folder, json.loads((folder / "wanted.json").read_bytes())["objects"]
        )
        reconciler.read()
        reconciler.reconcile("--early" in arguments)
    except SchedulerError as error:
        print(error, file=sys.stderr)
        return 1
    except DamagedRecord as error:
        print(error, file=sys.stderr)
        # Not 1, which says that the state was read.
        return 2
    return 0
