"""A sweep's folder, on shared storage.

Trials are numbered from 1. Each leaves N.log, then N.exit once its command has ended by itself,
or `pruned` in N.exit, then N.json once Optuna has been told. A task that runs a trial again starts
after the last of these steps that was done.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpcdeploy.agent.jobs.metric import Reader
from hpcdeploy.base.problems import BadInput, Problem

FORMAT = 1
_RANGES = ("float", "log", "int")
PRUNED = "pruned"


@dataclass(frozen=True)
class Parameter:
    name: str
    # One of _RANGES, with its two ends; or `choice`.
    kind: str
    values: list[Any]

    @property
    def points(self) -> Sequence[Any]:
        """Of a grid, which takes only `choice` and `int`."""
        return range(self.values[0], self.values[1] + 1) if self.kind == "int" else self.values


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
    pattern: str | None = None
    prune: bool = False
    grid: bool = False
    seeds: list[str] = field(default_factory=list)

    @property
    def space(self) -> list[Parameter]:
        return [
            *self.parameters,
            *([Parameter("seed", "choice", self.seeds)] if self.seeds else []),
        ]

    @property
    def size(self) -> int:
        """Of a grid."""
        return math.prod(len(parameter.points) for parameter in self.space)

    def point(self, number: int) -> dict[str, Any]:
        """Of a grid. The last parameter changes fastest."""
        rest = number - 1
        point = {}
        for parameter in reversed(self.space):
            rest, index = divmod(rest, len(parameter.points))
            point[parameter.name] = parameter.points[index]
        return point

    def point_of(self, number: int) -> int:
        """With seeds, trials that follow each other share a point. Points are numbered from 1."""
        return (number - 1) // len(self.seeds) + 1

    def reader(self) -> Reader:
        return Reader(self.metric, self.pattern)


@dataclass(frozen=True)
class Trial:
    number: int
    parameters: dict[str, Any]
    # None if it failed.
    value: float | None
    failure: str = ""
    # Then `value` is the last that it reached.
    pruned: bool = False
    # How many values it printed. None in a study of an earlier release.
    steps: int | None = None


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

    def conditions(self) -> dict[str, Any] | None:
        """None until a trial has been submitted, and in a study of an earlier release."""
        return self._read("conditions.json")

    def note_conditions(self, conditions: dict[str, Any]) -> None:
        self._write("conditions.json", conditions)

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

    def agree_on_point(self, point: int, proposed: dict[str, Any]) -> dict[str, Any]:
        """Gives the parameters of whichever of the point's trials came first."""
        own, name = f".point-{uuid.uuid4().hex}", f"point-{point}.json"
        self._write(own, {"parameters": proposed})
        # Unlike a rename, this replaces nothing, and unlike a lock it works on any shared storage.
        with contextlib.suppress(FileExistsError):
            os.link(self.folder / own, self.folder / name)
        (self.folder / own).unlink()
        stored = self._read(name)
        assert stored
        return dict(stored["parameters"])

    def finished(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("*.json") if path.stem.isdigit())

    def trial(self, number: int) -> Trial:
        return Trial(**self._read(f"{number}.json") or {})

    def finish(self, trial: Trial) -> None:
        self._write(f"{trial.number}.json", asdict(trial))

    def log(self, number: int) -> Path:
        return self.folder / f"{number}.log"

    def outcome(self, number: int, parameters: dict[str, Any], reader: Reader) -> Trial:
        """Of a trial whose command has ended."""
        ending = (self.folder / f"{number}.exit").read_text().strip()
        if ending not in ("0", PRUNED):
            return Trial(number, parameters, None, f"exit code {ending}")
        with self.log(number).open(errors="replace") as log:
            for line in log:
                reader.read(line)
        value, failure = reader.outcome()
        steps = None if failure else len(reader.texts())
        is_pruned = ending == PRUNED
        return Trial(number, parameters, value, "" if is_pruned else failure, is_pruned, steps)

    def mend(self) -> None:
        """Clears what a task left that was killed while it wrote the journal.

        No task may be running.
        """
        self.journal.with_name(f"{self.journal.name}.lock").unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.journal, self.journal.read_bytes().rfind(b"\n") + 1)
