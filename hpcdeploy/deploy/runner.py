"""Runs a tree through ansible-runner, and tells what happens in hpcdeploy's terms."""

import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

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
# ansible-runner has Ansible ignore the hang-up that tells of this process's death. It would then
# finish its task, such as replacing a file, without the lock.
_ANSIBLE = (
    "import runpy, signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    "runpy.run_module('ansible', run_name='__main__')"
)


@dataclass(frozen=True)
class TaskEvent:
    kind: Kind
    host: str
    task: str
    step: RoleTask
    said: str


def run(tree: Tree, on_event: Callable[[TaskEvent], None]) -> None:
    """Raises Failure if Ansible itself fails, and KeyboardInterrupt if it is interrupted."""
    effects.changing()
    output: list[str] = []
    heard = False

    def handle(event: dict[str, Any]) -> bool:
        nonlocal heard
        data, kind = event.get("event_data", {}), _KINDS.get(event["event"])
        role = tree.roles.get(data.get("role", ""))
        if kind and role and (step := role.steps.get(data["task"])):
            heard = True
            said = _said(data.get("res") or {}) if kind in ("failed", "unreachable") else ""
            if kind not in ("started", "item"):
                LOG.debug("%s", line(data["host"], data["task"], data.get("duration") or 0, kind))
            whole = TaskEvent(kind, data["host"], data["task"], step, said)
            for one in apart(whole, _failed_rows(whole, data.get("res") or {})):
                on_event(one)
        elif event["event"] in ("verbose", "error"):
            output.append(event.get("stdout", ""))
        return False  # Keeps the event off the disk.

    # A fresh private folder each time: ansible-runner reuses the options that it finds in an old
    # one.
    with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as private:
        project = Path(private, "project")
        tree.write(project)
        runner = ansible_runner.interface.init_runner(
            private_data_dir=private,
            playbook="site.yml",
            event_handler=handle,
            # Otherwise it takes over SIGINT and SIGTERM for the rest of the process.
            cancel_callback=lambda: False,
            quiet=True,
            suppress_env_files=True,
            settings={"suppress_output_file": True, "pexpect_timeout": 0.2},
            envvars=_settings(project),
        )
        # Ansible's commands are not on PATH in a virtual environment that was not activated.
        runner.config.command[:1] = [sys.executable, "-c", _ANSIBLE, "playbook"]
        # Such as a leftover ANSIBLE_SKIP_TAGS, which would make a run do less than it reports.
        for name in [
            n
            for n in os.environ
            if n.startswith("ANSIBLE_") and runner.config.env.get(n) == os.environ[n]
        ]:
            if name not in _settings(project):
                del runner.config.env[name]
        runner.run()
    if not heard:
        said = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(output[-15:]))
        raise Failure(
            Problem(
                "ansible", f"Ansible ran no task:\n{said}", "Reinstall hpcdeploy, and report it."
            )
        )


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
    mitogen = find_spec("ansible_mitogen")
    assert mitogen and mitogen.origin
    return {
        "ANSIBLE_CONFIG": str(project / "ansible.cfg"),
        "ANSIBLE_LOCAL_TEMP": str(project.parent / "tmp"),
        "ANSIBLE_STRATEGY": "mitogen_linear",
        "ANSIBLE_STRATEGY_PLUGINS": str(Path(mitogen.origin).parent / "plugins" / "strategy"),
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
