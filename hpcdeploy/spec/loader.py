"""Turns a file into a checked Cluster, or into all of its problems at once."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hpcdeploy.base import hostlist
from hpcdeploy.base.problems import BadInput, Problem, has_errors
from hpcdeploy.base.suggest import closest, suggest
from hpcdeploy.spec import rules
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import Document, KeyPath
from hpcdeploy.spec.models import ClusterFile

_EXPECTED = {
    "bool_parsing": ("A yes or no is expected here.", "Write true or false."),
    "bool_type": ("A yes or no is expected here.", "Write true or false."),
    "dict_type": (
        "Keys and values are expected here.",
        "Write `name: value` on indented lines below it.",
    ),
    "model_type": (
        "Keys and values are expected here.",
        "Write `key: value` on indented lines below it.",
    ),
}
_RANGES = [
    key.split(".")
    for key in (
        *("nodes.*.hosts", "networks.*.adapters", "sets.*", "nvlink_domains.*"),
        *("storage.*.nodes", "environments.*.nodes", "scheduler.partitions.*.nodes"),
        *(
            "networks.*.subnet_manager",
            "switches.*.nodes",
            "extras.*.nodes",
            "packages.repositories.*.nodes",
        ),
    )
]


def load(path: Path, lab: bool = False, text: str | None = None) -> tuple[Cluster, list[Problem]]:
    """The cluster and its warnings. Raises BadInput if there is any error."""
    document = Document(path, text)
    _check_whole_file(document)
    spec, problems, damaged = _validate(document)
    cluster = Cluster(spec, document, lab)
    problems += [*document.problems, *rules.check(cluster, damaged)]
    problems = sorted(
        dict.fromkeys(problems), key=lambda p: (p.file != str(path), p.file, p.line or 0)
    )
    if has_errors(problems):
        raise BadInput(*problems)
    return cluster, problems


def load_unchecked(path: Path, text: str) -> Cluster:
    """For a text that loaded once. The files that it names may have gone since."""
    document = Document(path, text)
    _check_whole_file(document)
    return Cluster(ClusterFile.model_validate(document.data), document)


def _check_whole_file(document: Document) -> None:
    """Refuse what makes reading on pointless or slow."""
    data = document.data
    if not isinstance(data, dict):
        remedy = "Start it with `version: 1` and `name:`, or write one with `hpcdeploy init`."
        raise BadInput(document.problem((), "invalid", "This is not a cluster file.", remedy))
    if re.fullmatch("[2-9]|[1-9][0-9]+", str(data.get("version"))):
        message = f"The file has format {data['version']}, and this hpcdeploy reads format 1."
        raise BadInput(
            document.problem(("version",), "newer-format", message, "Upgrade hpcdeploy.")
        )
    hosts = names = 0
    for path, value in _ranges(data, ()):
        try:
            count = hostlist.count(
                ",".join(map(str, value)) if isinstance(value, list) else str(value)
            )
        except ValueError:
            continue  # The model reports it, among the other problems.
        hosts += count if path[0] == "nodes" else 0
        # A single list that is too long is refused later, by its name.
        names += count if count <= hostlist.MAX_HOSTS else 0
        if hosts > hostlist.MAX_HOSTS:
            message = f"The file names more than {hostlist.MAX_HOSTS:,} hosts."
            raise BadInput(document.problem(path, "limit", message, "Check the ranges."))
        if names > hostlist.MAX_NAMES:
            message = f"The file's ranges hold more than {hostlist.MAX_NAMES:,} names in all."
            raise BadInput(
                document.problem(path, "limit", message, "Select hosts by their groups.")
            )


def _ranges(data: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Every value that may hold ranges."""
    here = [
        pattern
        for pattern in _RANGES
        if all(a in ("*", b) for a, b in zip(pattern, path, strict=False))
    ]
    if any(len(pattern) == len(path) for pattern in here):
        yield path, data
    elif here and isinstance(data, dict):
        for key, value in data.items():
            yield from _ranges(value, (*path, key))


def _validate(document: Document) -> tuple[ClusterFile, list[Problem], list[KeyPath]]:
    """Validate, cutting out what is wrong until the rest loads, so that the cross-checks can run on
    that.
    """
    data = document.data
    problems: list[Problem] = []
    damaged: list[KeyPath] = []
    first = True
    while True:
        try:
            return ClusterFile.model_validate(data), problems, damaged
        except ValidationError as invalid:
            errors = invalid.errors()
        cuts = []
        for error in errors:
            path = _path(error)
            if first:
                problems.append(document.problem(_as_written(data, path), *_explain(error, path)))
            cuts.append(
                _as_written(
                    data, path[:-1] if error["type"] == "missing" and len(path) > 1 else path
                )
            )
            if error["type"] == "extra_forbidden" and (
                meant := closest(str(path[-1]), _keys(path[:-1]))
            ):
                damaged.append((*path[:-1], meant))
        damaged += cuts
        for cut in cuts:
            _cut(data, cut)
        data = {**data, "version": "1", "name": data.get("name") or "unnamed"}
        first = False


def _path(error: ErrorDetails) -> KeyPath:
    """The error's location without pydantic's markers: for a bad key, and for the form of `cpus`."""
    path = error["loc"]
    if error["type"] == "value_error" and path[-1] == "[key]":
        path = path[:-1]
    return path[:3] + path[4:] if path[:3:2] == ("nodes", "cpus") else path


def _as_written(data: Any, path: KeyPath) -> KeyPath:
    """The path without the index that a single value gets where a list is allowed."""
    written: list[str | int] = []
    for key in path:
        if isinstance(key, int) and not isinstance(data, list):
            continue
        written.append(key)
        data = (
            data[key] if isinstance(key, int) else data.get(key) if isinstance(data, dict) else None
        )
    return tuple(written)


def _cut(data: Any, path: KeyPath) -> None:
    """Remove the value at `path`, or the list that holds it."""
    *parents, last = path
    for key in parents:
        if key not in data:
            return  # Already cut, for another error.
        if not isinstance(data[key], dict):
            last = key
            break
        data = data[key]
    data.pop(last, None)


def _explain(error: ErrorDetails, path: KeyPath) -> tuple[str, str, str]:
    kind = error["type"]
    if kind == "extra_forbidden":
        return "unknown-key", f"Unknown key {path[-1]!r}.", suggest(str(path[-1]), _keys(path[:-1]))
    if kind == "missing":
        return "missing", f"The key {path[-1]!r} is required.", "Add it."
    if kind == "literal_error":
        choices = re.findall("'(.*?)'", error["ctx"]["expected"])
        words = re.findall(r"[^,\s]+", str(error["input"]))
        remedy = suggest(str(error["input"]), choices)
        if len(words) > 1 and set(words) <= set(choices) and isinstance(path[-1], int):
            remedy = f"Write a list as [{', '.join(words)}]."
        return "invalid", f"{error['input']!r:.80} is not allowed here.", remedy
    if kind == "model_type" and path[:3:2] == ("nodes", "gpus"):
        return (
            "invalid",
            "GPUs need a model and a count.",
            "Write them as {model: h100-sxm, count: 8}.",
        )
    if kind == "value_error":
        return "invalid", *rules.sentences(error["ctx"]["error"])
    return "invalid", *_EXPECTED.get(kind, (f"{error['msg']}.", "Correct the value."))


def _keys(path: KeyPath) -> list[str]:
    """The keys allowed in the model at `path`."""
    model: type[BaseModel] = ClusterFile
    keys = iter(key for key in path if isinstance(key, str))
    for key in keys:
        model, named = _model_in(model.model_fields[key].annotation) or (model, False)
        if named:
            next(keys, None)
    return list(model.model_fields)


def _model_in(annotation: Any) -> tuple[type[BaseModel], bool] | None:
    """The model inside a field's type, and whether it lies under a name of the user's."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, False
    for argument in get_args(annotation):
        if found := _model_in(argument):
            return found[0], found[1] or getattr(annotation, "__origin__", None) is dict
    return None
