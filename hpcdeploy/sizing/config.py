"""Reads values from a Hugging Face config.json, and names the key when one is missing or wrong."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.spec.text import read_text

# A file that names the format of every expert's matrices has several megabytes.
MAX_BYTES = 32 * 2**20
_LARGEST = 10**8
T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """A file, or one section of it."""

    path: Path
    values: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""
    # The keys that lead to this section, and the file's own spelling of our keys.
    within: tuple[str, ...] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        remedy = "Give a config.json, a folder that has one, or a size."
        file = cls(path, source=read_text(path, remedy, MAX_BYTES))
        try:
            values = json.loads(file.source, object_pairs_hook=file._unique)
        except (ValueError, RecursionError) as error:
            message = f"Not valid JSON: {getattr(error, 'msg', 'not text')}."
            line = getattr(error, "lineno", None)
            raise BadInput(
                Problem("syntax", message, "Download it again.", file=str(path), line=line)
            ) from None
        if not isinstance(values, dict):
            raise file.error(None, "This is not a model's configuration.", "Give its config.json.")
        return replace(file, values=values)

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise self.error(key, "It is given twice, with different values.", "Keep one.")
            values[key] = value
        return values

    def error(self, key: str | None, message: str, remedy: str) -> BadInput:
        keys = (*self.within, self.spellings.get(key, key)) if key else self.within
        place = 0 if keys else -1
        for step in keys:
            place = self.source.find(f'"{step}"', place) if place >= 0 else -1
        line = self.source.count("\n", 0, place) + 1 if place >= 0 else None
        path = ".".join(keys) or None
        return BadInput(
            Problem("bad-model", message, remedy, file=str(self.path), line=line, path=path)
        )

    def not_allowed(self, key: str, value: object, remedy: str) -> BadInput:
        return self.error(key, f"{json.dumps(value)[:40]} is not allowed here.", remedy)

    def _missing(self, key: str) -> BadInput:
        return self.error(key, "The key is missing.", "Add it, from the model's own config.json.")

    def with_values(self, **values: object) -> Self:
        return replace(self, values={**self.values, **values})

    def with_defaults(self, **defaults: object) -> Self:
        absent = {key: value for key, value in defaults.items() if self.get(key) is None}
        return self.with_values(**absent)

    def with_aliases(self, **aliases: str) -> Self:
        """Reads each key that the file lacks under its other name."""
        used = {key: other for key, other in aliases.items() if self.get(key) is None}
        found = self.with_values(**{key: self.get(other) for key, other in used.items()})
        return replace(found, spellings={**self.spellings, **used})

    def get(self, key: str, absent: Any = None) -> Any:
        return self.values.get(key, absent)

    def section(self, key: str) -> Self | None:
        if (value := self.get(key)) is None:
            return None
        if not isinstance(value, dict):
            raise self.not_allowed(key, value, "Give keys and values.")
        return replace(self, values=value, within=(*self.within, key), spellings={})

    def required_section(self, key: str) -> Self:
        if (found := self.section(key)) is None:
            raise self._missing(key)
        return found

    def sections(self, key: str, count: int) -> list[Self]:
        if not isinstance(items := self.get(key), list) or len(items) != count:
            raise self.not_allowed(key, items, f"List {count} entries, one for each layer.")
        return [self.with_values(**{key: item}).required_section(key) for item in items]

    def number(
        self, key: str, default: int | None = None, low: int = 1, high: int = _LARGEST
    ) -> int:
        if (value := self.get(key)) is None:
            if default is None:
                raise self._missing(key)
            return default
        digits = str(value).strip().removesuffix(".0")
        if not (digits.removeprefix("-").isdecimal() and len(digits) < 10):
            raise self.not_allowed(key, value, f"Give a whole number, {low} or more.")
        if not low <= int(digits) <= high:
            raise self.not_allowed(key, value, f"Give a whole number from {low} to {high}.")
        return int(digits)

    def numbers(self, *keys: str) -> tuple[int, ...]:
        return tuple(map(self.number, keys))

    def fraction(self, key: str) -> float:
        if not isinstance(value := self.get(key), int | float) or not 0 < value <= _LARGEST:
            raise self.not_allowed(key, value, "Give a number above 0.")
        return value

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key), bool | None):
            raise self.not_allowed(key, value, "Write true or false, without quotes.")
        return default if value is None else value

    def _list(self, key: str, kind: type[T], remedy: str) -> list[T]:
        items = self.get(key) or []
        if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
            raise self.not_allowed(key, items, remedy)
        return items

    def names(self, *keys: str) -> list[str]:
        return [name for key in keys for name in self._list(key, str, "Give a list of names.")]

    def indexes(self, key: str) -> set[int] | None:
        if self.get(key) is None:
            return None
        return set(self._list(key, int, "Give a list of layers' numbers."))

    def listed(self, key: str, choices: Sequence[T], count: int | None = None) -> list[T] | None:
        """One of `choices` for each layer, from a list or from the letters of a text."""
        if (items := self.get(key)) is None:
            return None
        if not isinstance(items, list | str):
            raise self.not_allowed(key, items, "Give a list.")
        if unknown := [item for item in items if item not in choices]:
            raise self.not_allowed(key, unknown[0], f"Known are {', '.join(map(str, choices))}.")
        if count and len(items) < count:
            message = f"It lists {len(items)} layers, and the model has {count}."
            raise self.error(key, message, "Correct one of them.")
        found: list[Any] = list(items[:count])
        return found

    def quotient(self, key: str, dividend: int, divisor: int, what: str) -> int:
        if dividend % divisor:
            message = f"{divisor} does not divide {what}, which is {dividend}."
            raise self.error(key, message, "Correct one of them.")
        return dividend // divisor
