"""Makes a scheduler's objects match a list, and takes back only what it did itself."""

from __future__ import annotations

import json
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from hpcdeploy.agent.schedulers.interface import Refused

FORMAT = 1
# Attributes by object. An object is named by its kind and its name, as `queue batch`.
Objects = dict[str, dict[str, str]]
_SHOWN = 20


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

    def postponed(self, attribute: str) -> bool:
        """Whether it cannot be set yet."""
        return False


def _plain(value: str | None) -> list[str]:
    return sorted(re.findall(r"[^\s,]+", (value or "").lower()))


class Settling:
    """Its record says which objects it made, and for each attribute that it set what was there
    before.

    The record is written ahead of each change, so that a killed run leaves nothing that it does not
    know for its own.
    """

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._path = store, folder / "record.json"
        self._wanted: Objects = json.loads((folder / "wanted.json").read_bytes())["objects"]
        empty: dict[str, Any] = {"format": FORMAT, "made": [], "before": {}, "shown": {}}
        self._record = dict(json.loads(self._path.read_bytes())) if self._path.exists() else empty
        if self._record["format"] != FORMAT:
            raise Refused(f"{self._path} was written by a newer hpcdeploy")
        self._found = store.read({*self._wanted, *self._record["made"], *self._record["before"]})

    def _save(self) -> None:
        self._path.with_suffix(".new").write_text(json.dumps(self._record))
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

    def differences(self, early: bool) -> Iterator[str]:
        for name in self._kept():
            if name not in self._found:
                yield f"create {name}"
                continue
            for key, value in self._changes(name).items():
                if not (early and self._store.postponed(key)):
                    yield (
                        f"{name}: {key} {self._found[name].get(key) or 'unset'} -> "
                        f"{value or 'unset'}"
                    )
        yield from (f"remove {name}" for name in self._gone() if name in self._found)

    def settle(self, early: bool) -> None:
        record, store = self._record, self._store
        if missing := [name for name in self._wanted if name not in self._found]:
            record["made"] = list(dict.fromkeys([*record["made"], *missing]))
            self._save()
            for name in missing:
                store.create(name, self._wanted[name])
            self._found = store.read(self._kept() + self._gone())
        if lost := [name for name in self._wanted if name not in self._found]:
            raise Refused(f"{lost[0]} was created, and is not listed under that name")
        changes = {
            name: {
                key: value
                for key, value in self._changes(name).items()
                if not (early and store.postponed(key))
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


def main(store: Store, arguments: list[str]) -> int:
    """`check` is a guard, and `apply` its script.

    With `--early`, what cannot be set yet is left.
    """
    early = "--early" in arguments
    try:
        settling = Settling(store, Path(sys.argv[0]).parent)
        if arguments[0] == "apply":
            settling.settle(early)
            return 0
        lines = list(settling.differences(early))
    except Refused as error:
        print(error, file=sys.stderr)
        return 1
    print(
        *lines[:_SHOWN],
        *([f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []),
        sep="\n",
    )
    return int(bool(lines))
