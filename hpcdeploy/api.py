"""The Python API. Each function runs the code of the command of its name, and gives what `--json`
would print.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from hpcdeploy.agent.problems import BadInput, Failure, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.cli import changing, deploy, locking, rendering
from hpcdeploy.cli import validate as validating
from hpcdeploy.cli.source import Source
from hpcdeploy.spec import loader


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A valid cluster file, as it was when `load` read it."""

    name: str
    file: Path
    hosts: tuple[str, ...]
    partitions: Mapping[str, tuple[str, ...]]
    warnings: tuple[Problem, ...]
    _source: Source = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Lock:
    name: str
    file: Path
    status: Literal["current", "written", "missing", "stale"]


@dataclass(frozen=True, kw_only=True)
class Change:
    hosts: tuple[str, ...]
    component: str
    resource: str
    action: Literal["create", "update", "remove"]
    cost: Literal["live", "restart", "drain", "reboot"]
    diff: str
    drains: tuple[str, ...]
    jobs: tuple[str, ...]
    consequence: str | None = None
    # None in a plan.
    status: Literal["done", "failed", "blocked"] | None = None


@dataclass(frozen=True, kw_only=True)
class Check:
    id: str
    status: Literal["pass", "warn", "fail", "skip"]
    hosts: tuple[str, ...]
    message: str
    measured: float | str | None
    expected: float | str | None
    unit: str | None
    remedy: str | None
    by_host: Mapping[str, float]
    pinned: bool


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a function did and found. A field that does not apply to it is empty."""

    ok: bool
    problems: tuple[Problem, ...]
    locks: tuple[Lock, ...] = ()
    changes: tuple[Change, ...] = ()
    consequences: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    unreachable: tuple[str, ...] = ()
    # Its id in the history.
    entry: int | None = None

    def __bool__(self) -> bool:
        return self.ok


def load(file: str | PathLike[str], *, lab: bool = False) -> Cluster:
    """Reads and checks a cluster file. Raises BadInput with all its problems."""
    path = Path(file).absolute()
    found, warnings = loader.load(path, lab)
    return Cluster(
        name=found.name,
        file=path,
        hosts=tuple(found.hosts),
        partitions={
            name: tuple(host.name for host in found.partition_hosts(name))
            for name in found.partitions
        },
        warnings=tuple(warnings),
        _source=Source(path, lab, found.document.text),
    )


def lock(cluster: Cluster, *, update: bool = False, check: bool = False) -> Result:
    """Writes the locks that are missing or stale."""
    return _run(locking.lock, cluster, update, check)


def render(cluster: Cluster, output: str | PathLike[str]) -> Result:
    """Writes the Ansible tree, the images' definitions and the locks into a folder."""
    return _run(rendering.render, cluster, Path(output))


def plan(
    cluster: Cluster, *, limit: str | Sequence[str] | None = None, adopt: str | Sequence[str] = ()
) -> Result:
    """Gives what differs on the hosts. Changes nothing."""
    return _run(deploy.plan, cluster, _selector(limit), _words(adopt), False)


def apply(
    cluster: Cluster,
    *,
    yes: bool = False,
    limit: str | Sequence[str] | None = None,
    adopt: str | Sequence[str] = (),
    validate: bool = True,
    batch: int | None = None,
    wait: str | None = None,
) -> Result:
    """Makes the hosts match, then checks them.

    It never asks: to drain, reboot or remove, it needs `yes`.
    """
    if batch is not None and batch < 1:
        raise BadInput(
            Problem("usage", f"{batch} is out of range.", "Give 1 or more.", path="--batch")
        )
    flags = changing.Flags(yes, validate, batch, wait, may_ask=False)
    return _run(deploy.apply, cluster, _selector(limit), _words(adopt), flags)


def validate(
    cluster: Cluster,
    *,
    only: str | Sequence[str] = (),
    level: Literal["quick", "full"] = "quick",
    limit: str | Sequence[str] | None = None,
    user: str | None = None,
    time_limit: str | None = None,
    strict: bool = False,
) -> Result:
    """Runs the checks. Changes no configuration."""
    flags = validating.Flags(_words(only), level, user, time_limit, strict)
    return _run(validating.validate, cluster, _selector(limit), flags)


def _words(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _selector(given: str | Sequence[str] | None) -> str | None:
    return None if given is None else ",".join(_words(given))


def _run(command: Callable[..., None], cluster: Cluster, *arguments: Any) -> Result:
    if not isinstance(cluster, Cluster):
        raise TypeError(f"Give what hpcdeploy.load() returns, not a {type(cluster).__name__}.")
    report = Report(as_json=True)
    try:
        command(report, cluster._source, *arguments)
    except BadInput:
        raise
    except Failure as failure:
        report.add(failure.problems)
        report.fail(failure.exit_code)
    return TypeAdapter(Result).validate_python(
        {**report.fields, "ok": report.ok, "problems": report.problems}
    )
