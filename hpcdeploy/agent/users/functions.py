"""submit, sweep and job as Python functions. Each runs the command of its name."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from hpcdeploy.agent.users.main import run
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.report import Report

__all__ = ["BadInput", "Job", "Problem", "job", "submit", "sweep"]
_INTERRUPTED = 130


class Answer(SimpleNamespace):
    """It has `ok`, `problems`, and an attribute for each key of the command's JSON."""

    def __bool__(self) -> bool:
        return bool(self.ok)


def _run(*words: str) -> Answer:
    report = Report(as_json=True)
    with report.catching():
        run(report, list(words))
    error = report.error
    if isinstance(error, Failure) and error.exit_code == _INTERRUPTED:
        raise KeyboardInterrupt(str(error))
    if error and (isinstance(error, BadInput) or not isinstance(error, Failure)):
        raise error
    for problem in report.problems:
        if problem.severity == "warning" or error:
            print(problem, file=sys.stderr)
    return Answer(ok=report.ok, problems=report.problems, **report.fields)


@dataclass(frozen=True)
class Job:
    """A job of the cluster's. It is false, and has no id, if the scheduler did not answer."""

    id: str | None
    problems: Sequence[Problem] = ()

    def __bool__(self) -> bool:
        return self.id is not None

    def _ask(self, action: str) -> Answer:
        if self.id is None:
            raise BadInput(*self.problems)
        return _run("job", action, self.id)

    def wait(self) -> Answer:
        return self._ask("wait")

    def why(self) -> Answer:
        return self._ask("why")

    def cancel(self) -> Answer:
        return self._ask("cancel")

    def status(self) -> Answer:
        return self._ask("status")

    def stats(self) -> Answer:
        return self._ask("stats")

    def logs(self) -> Answer:
        return self._ask("logs")


def _flags(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if name in ("dry_run", "interactive", "json", "help", "verbose", "wait"):
            raise TypeError(f"`{name}` is only for the command line.")
        if isinstance(value, Job):
            if not value:
                raise BadInput(*value.problems)
            value = value.id
        if name in ("seeds", "hosts") and isinstance(value, (list, tuple, range)):
            value = ",".join(map(str, value))
        if isinstance(value, Mapping):
            value = [f"{key}={_space(space)}" for key, space in value.items()]
        if name == "https":
            yield from [] if value else ["--no-https"]
        elif value is True:
            yield f"--{flag}"
        elif value is False:
            yield from ["--no-per-node"] if name == "per_node" else []
        elif isinstance(value, (list, tuple)):
            yield from (f"--{flag}={one}" for one in value)
        elif value is not None:
            yield f"--{flag}={value}"


def _space(given: Any) -> str:
    if isinstance(given, str):
        return given
    if any("," in str(choice) for choice in given):
        raise BadInput(Problem("usage", f"A choice in {given} has a comma.", "Choose among names."))
    return f"choice:{','.join(map(str, given))}"


def _words(command: str | Sequence[object]) -> list[str]:
    if isinstance(command, (str, os.PathLike)):
        return shlex.split(command) if isinstance(command, str) else [os.fspath(command)]
    return list(map(str, command))


def submit(command: str | Sequence[object], **flags: Any) -> Job:
    """Queues a job. A flag is written as `nodes=2` or `snapshot=True`."""
    answer = _run("submit", *_flags(flags), "--", *_words(command))
    return Job(answer.job_id, tuple(answer.problems))


def sweep(command: str | Sequence[object], **flags: Any) -> Answer:
    """Runs a sweep to its end. The space is written as `param={"lr": "log:1e-5:1e-2"}`."""
    return _run("sweep", *_flags(flags), "--", *_words(command))


def job(id: str | int) -> Job:
    """A job that was submitted earlier."""
    return Job(str(id))
