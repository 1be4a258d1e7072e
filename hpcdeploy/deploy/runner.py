"""Runs trees through ansible-runner, and tells what happens in hpcdeploy's terms."""

import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import ansible_runner

from hpcdeploy.base import effects
from hpcdeploy.base.log import LOG, line
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.playbooks.role import RoleTask
from hpcdeploy.playbooks.tree import Tree
from hpcdeploy.remote import fan_out
from hpcdeploy.remote.route import SSH_ENVIRONMENT

Kind = Literal["started", "item", "ok", "failed", "unreachable"]
_KINDS: dict[str, Kind] = {
    "runner_on_start": "started",
    "runner_item_on_ok": "item",
    "runner_on_ok": "ok",
    "runner_on_skipped": "ok",
    "runner_on_failed": "failed",
    "runner_on_unreachable": "unreachable",
}
_IN_ANSIBLE = Path(__file__).with_name("in_ansible")


@dataclass(frozen=True)
class TaskEvent:
    kind: Kind
    host: str
    task: str
    step: RoleTask
    said: str


class Job(NamedTuple):
    tree: Tree
    on_event: Callable[[TaskEvent], None]


def run(jobs: Iterator[Job]) -> None:
    """Takes each job from `jobs` once the one before has ended. One Ansible runs them all.

    Raises Failure if Ansible itself fails, and KeyboardInterrupt if it is interrupted.
    """
    # It goes round again only if an Ansible has died.
    for first in jobs:
        effects.changing()
        # A fresh private folder each time: ansible-runner reuses the options that it finds in an
        # old one.
        with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as private:
            os.mkfifo(pipe := Path(private, "trees"))
            # Opened for reading too, which does not wait for Ansible to start.
            with open(os.open(pipe, os.O_RDWR), "w", buffering=1) as orders:
                _Ansible(pipe, orders, first, jobs).run()


class _Ansible:
    def __init__(self, pipe: Path, orders: TextIO, first: Job, others: Iterator[Job]) -> None:
        self._pipe = pipe
        self._private = pipe.parent
        self._orders = orders
        self._others = others
        self._output: list[str] = []
        self._process: int | None = None
        self._error: Exception | None = None
        self._begin(first, self._private / "project")

    def _begin(self, job: Job, folder: Path) -> None:
        self._job = job
        self._heard = False
        job.tree.write(folder)
        print(folder, file=self._orders)

    def run(self) -> None:
        settings = _settings(self._private / "project")
        runner = ansible_runner.interface.init_runner(
            private_data_dir=str(self._private),
            playbook=str(self._pipe),
            event_handler=self._handle,
            # Otherwise it takes over SIGINT and SIGTERM for the rest of the process.
            cancel_callback=lambda: False,
            quiet=True,
            suppress_env_files=True,
            settings={"suppress_output_file": True, "pexpect_timeout": 0.2},
            envvars=settings,
        )
        runner.config.command[:1] = [sys.executable, "-P", str(_IN_ANSIBLE / "series.py")]
        # Such as a leftover ANSIBLE_SKIP_TAGS, which would make a run do less than it reports.
        for name in os.environ.keys() - settings.keys():
            if name.startswith("ANSIBLE_") and runner.config.env.get(name) == os.environ[name]:
                del runner.config.env[name]
        try:
            runner.run()
        except BaseException:
            # It must not go on once the lock has been given back.
            if self._process:
                runner.handle_termination(self._process)
            raise
        if self._error:
            raise self._error
        if not self._heard:
            said = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(self._output[-15:]))
            remedy = "Reinstall hpcdeploy, and report it."
            raise Failure(Problem("ansible", f"Ansible ran no task:\n{said}", remedy))

    def _handle(self, event: dict[str, Any]) -> bool:
        if event["event"] == "playbook_on_start":
            self._process = event["pid"]
        elif event["event"] == "playbook_on_stats":
            self._go_on()
        elif event["event"] in ("verbose", "error"):
            self._output.append(event.get("stdout", ""))
        elif kind := _KINDS.get(event["event"]):
            self._tell(kind, event.get("event_data", {}))
        return False  # Keeps the event off the disk.

    def _go_on(self) -> None:
        try:
            if self._heard and (job := next(self._others, None)):
                return self._begin(job, Path(tempfile.mkdtemp(dir=self._private)))
        except Exception as error:
            # ansible-runner would swallow some, and Ansible would then wait for ever.
            self._error = error
        print(file=self._orders)

    def _tell(self, kind: Kind, data: dict[str, Any]) -> None:
        role = self._job.tree.roles.get(data.get("role", ""))
        if not role or not (step := role.steps.get(data["task"])):
            return
        self._heard = True
        result = data.get("res") or {}
        said = _said(result) if kind in ("failed", "unreachable") else ""
        if kind not in ("started", "item"):
            LOG.debug("%s", line(data["host"], data["task"], data.get("duration") or 0, kind))
        whole = TaskEvent(kind, data["host"], data["task"], step, said)
        for one in apart(whole, _failed_rows(whole, result)):
            self._job.on_event(one)


def _failed_rows(event: TaskEvent, result: dict[str, Any]) -> dict[str, str]:
    if event.kind == "failed" and event.step.is_for_users:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return dict(json.loads(result["stdout"])["failed"])
    return {}


def apart(event: TaskEvent, failed: dict[str, str]) -> Iterator[TaskEvent]:
    """One event for each resource that failed by itself, with what it said, and one for the rest."""
    if not failed:
        yield event
        return
    if rest := tuple(resource for resource in event.step.resources if resource.id not in failed):
        yield replace(event, kind="ok", step=RoleTask(rest, completes=True), said="")
    for resource in event.step.resources:
        if resource.id in failed:
            step = RoleTask((resource,), completes=True)
            yield TaskEvent(
                "failed", event.host, f"Set up {resource.name}", step, failed[resource.id]
            )


def _settings(project: Path) -> dict[str, str]:
    return {
        "ANSIBLE_CONFIG": str(project / "ansible.cfg"),
        "ANSIBLE_LOCAL_TEMP": str(project.parent / "tmp"),
        "ANSIBLE_STRATEGY": "kept_linear",
        "ANSIBLE_STRATEGY_PLUGINS": str(_IN_ANSIBLE),
        **({"ANSIBLE_FORKS": str(fan_out.width())} if fan_out.VARIABLE in os.environ else {}),
        "LC_ALL": "C.UTF-8",
        **SSH_ENVIRONMENT,
        # For `connection: local` on a machine whose only Python is this one.
        "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin:{Path(sys.executable).parent}",
    }


def _said(result: dict[str, Any]) -> str:
    if failed := [
        item for item in result.get("results", []) if isinstance(item, dict) and item.get("failed")
    ]:
        result = failed[0]
    if "censored" in result:
        return "The output is hidden, because the step handles a secret."
    output = "\n".join(
        filter(None, (str(result.get(key) or "").strip() for key in ("stdout", "stderr")))
    )
    return "\n".join((output or str(result.get("msg", "")).strip()).splitlines()[-15:])
