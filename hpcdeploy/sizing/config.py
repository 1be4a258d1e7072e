"""Reads values from a Hugging Face config.json, and names the key when one is missing or wrong."""

import json
from pathlib import Path
from typing import Any

from hpcdeploy.agent.problems import BadInput, Problem

MAX_BYTES = 2**20
_LARGEST = 10**8


class Config:
    def __init__(self, path: Path) -> None:
        self._path, self._raw = path, b""
        try:
            with path.open("rb") as stream:
                self._raw = stream.read(MAX_BYTES + 1)
            if len(self._raw) > MAX_BYTES:
                raise self.error(
                    None,
                    "The file is larger than 1 MiB.",
                    "Give the model's config.json, not its weights.",
                )
            self._values: Any = json.loads(self._raw, object_pairs_hook=self._unique)
        except OSError as error:
            raise self.error(
                None, f"{error.strerror}.", "Give a config.json, a folder that has one, or a size."
            ) from None
        except (ValueError, RecursionError) as error:
            message, line = (
                f"Not valid JSON: {getattr(error, 'msg', 'not text')}.",
                getattr(error, "lineno", None),
            )
            raise BadInput(
                Problem("syntax", message, "Download it again.", file=str(path), line=line)
            ) from None
        if not isinstance(self._values, dict):
            raise self.error(None, "This is not a model's configuration.", "Give its config.json.")

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise self.error(key, "It is given twice, with different values.", "Keep one.")
            values[key] = value
        return values

    def error(self, key: str | None, message: str, remedy: str) -> BadInput:
        place = self._raw.find(f'"{key}"'.encode()) if key else -1
        line = self._raw.count(b"\n", 0, place) + 1 if place >= 0 else None
        return BadInput(
            Problem("bad-model", message, remedy, file=str(self._path), line=line, path=key)
        )

    def get(self, key: str, absent: Any = None) -> Any:
        return self._values.get(key, absent)

    def number(self, key: str, default: int | None = None, low: int = 1) -> int:
        if (value := self.get(key)) is None:
            if default is None:
                raise self.error(
                    key, "The key is missing.", "Add it, from the model's own config.json."
                )
            return default
        digits = str(value).strip().removesuffix(".0")
        if not (digits.isdecimal() and len(digits) < 10 and low <= int(digits) <= _LARGEST):
            raise self.error(
                key,
                f"{json.dumps(value)[:40]} is not allowed here.",
                f"Give a whole number, {low} or more.",
            )
        return int(digits)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key), bool | None):
            raise self.error(
                key,
                f"{json.dumps(value)[:40]} is not allowed here.",
                "Write true or false, without quotes.",
            )
        return default if value is None else value

    def quotient(self, key: str, dividend: int, divisor: int, what: str) -> int:
        if dividend % divisor:
            raise self.error(
                key,
                f"{divisor} does not divide {what}, which is {dividend}.",
                "Correct one of them.",
            )
        return dividend // divisor
