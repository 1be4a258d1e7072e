"""A sweep's folder, on shared storage.

Trials are numbered from 1. Each leaves N.log, then N.exit once its command has ended by itself,
then N.json once Optuna has been told. A task that runs a trial again starts after the last of these
steps that was done.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hpcdeploy.base.problems import BadInput, Problem

FORMAT = 1
_RANGES = ("float", "log", "int")
# What may stand before a number: a quote, as from Hugging Face's Trainer, or a repr's name.
_WRAPPING = r"(?:[\"']|(?:tensor|array|np\.float\d+)\()?"
_VALUE = r"nan\b|-?inf(?:inity)?\b|[-+]?\.?\d[\d.]*(?:e[-+]?\d+)?"


@dataclass(frozen=True)
class Parameter:
    name: str
    # One of _RANGES, with its two ends; or `choice`.
    kind: str
    values: list[Any]


def parameter(text: str) -> Parameter:
    name, _, space = text.partition("=")
    forms = "Write NAME=float:LOW:HIGH, NAME=log:LOW:HIGH, NAME=int:LOW:HIGH or NAME=choice:A,B."
    kind, _, rest = space.partition(":")
    if (
        not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)
        or kind not in (*_RANGES, "choice")
        or not rest
    ):
        raise ValueError(f"{text!r} is not a parameter. {forms}")
    if name == "trial":
        raise ValueError("{trial} is the trial's number. Choose another name.")
    if kind == "choice":
        return Parameter(name, kind, list(dict.fromkeys(rest.split(","))))
    try:
        low, high = map(int if kind == "int" else float, rest.split(":"))
    except ValueError:
        raise ValueError(f"{text!r} is not a range of numbers. {forms}") from None
    if not -math.inf < low < high < math.inf or (kind == "log" and low <= 0):
        raise ValueError(
            f"{text!r} is not a range. Give the low end first, and for `log` one above 0."
        )
    return Parameter(name, kind, [low, high])


@dataclass(frozen=True)
class Search:
    """What has to stay the same for trials to be comparable."""

    command: list[str]
    parameters: list[Parameter]
    metric: str
    maximize: bool
    seed: int | None


@dataclass(frozen=True)
class Trial:
    number: int
    parameters: dict[str, Any]
    # None if it failed.
    value: float | None
    failure: str = ""


class Study:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.journal = self.folder / "optuna.journal"

    def _write(self, name: str, content: dict[str, Any]) -> None:
        new = self.folder / f".{name}.new"
        with new.open("w") as file:
            json.dump({"format": FORMAT, **content}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        new.replace(self.folder / name)

    def _read(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name
        try:
            stored: dict[str, Any] = json.loads(path.read_bytes())
            if stored.pop("format") == FORMAT:
                return stored
            problem = Problem(
                "newer-format", "A newer hpcdeploy wrote this.", "Use that one.", file=str(path)
            )
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, AttributeError, TypeError):
            problem = Problem(
                "bad-study",
                "This file is damaged.",
                "Delete it, and run the sweep again.",
                file=str(path),
            )
        raise BadInput(problem)

    def search(self) -> Search | None:
        if not (stored := self._read("search.json")):
            return None
        return Search(
            **{**stored, "parameters": [Parameter(**row) for row in stored["parameters"]]}
        )

    def begin(self, search: Search) -> None:
        self._write("search.json", asdict(search))

    def job(self, cluster: str, scheduler: str) -> str | None:
        """The array that was submitted last, if its id still means something."""
        stored = self._read("job.json")
        return (
            stored["id"]
            if stored and (stored["cluster"], stored["scheduler"]) == (cluster, scheduler)
            else None
        )

    def note_job(self, cluster: str, scheduler: str, job: str) -> None:
        self._write("job.json", {"cluster": cluster, "scheduler": scheduler, "id": job})

    def finished(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("*.json") if path.stem.isdigit())

    def trial(self, number: int) -> Trial:
        return Trial(**self._read(f"{number}.json") or {})

    def finish(self, trial: Trial) -> None:
        self._write(f"{trial.number}.json", asdict(trial))

    def outcome(self, number: int, metric: str) -> tuple[float | None, str]:
        """The last value in a trial's log, or why there is none."""
        if code := int((self.folder / f"{number}.exit").read_text()):
            return None, f"exit code {code}"
        name = rf"(?<![\w./-]){re.escape(metric)}[\"']?"
        pattern = re.compile(rf"(?i){name}[ \t]*[=:][ \t]*{_WRAPPING}({_VALUE})")
        with (self.folder / f"{number}.log").open(errors="replace") as log:
            last = [found[-1] for found in map(pattern.findall, log) if found][-1:]
        with contextlib.suppress(ValueError):
            if last and math.isfinite(value := float(last[0].rstrip("."))):
                return value, ""
        return None, f"{metric} is {last[0]}" if last else f"it printed no `{metric}=VALUE`"

    def mend(self) -> None:
        """Clears what a task left that was killed while it wrote the journal.

        No task may be running.
        """
        self.journal.with_name(f"{self.journal.name}.lock").unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.journal, self.journal.read_bytes().rfind(b"\n") + 1)
