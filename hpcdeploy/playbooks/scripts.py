"""Tasks that run a script or a guard."""

from typing import Any

from hpcdeploy.playbooks.role_files import RoleFiles
from hpcdeploy.state.resources import HOST

Task = dict[str, Any]
# Linux takes 128 KiB in one argument.
_LONGEST_ARGUMENT = 100_000


def script_task(
    files: RoleFiles, name: str, label: str, script: str, python: bool = False, **arguments: Any
) -> Task:
    interpreter = ["/usr/bin/python3", "-Ic"] if python else ["/bin/sh", "-ec"]
    if len(script) > _LONGEST_ARGUMENT and not python and "stdin" not in arguments:
        argv = [*interpreter, 'eval "$(cat)"']
        arguments["stdin"] = files.shared_text("script", script)
    else:
        argv = [*interpreter, files.text(f"{label}.{'py' if python else 'sh'}", script)]
    task: Task = {
        "name": name,
        "ansible.builtin.command": {"argv": argv, "expand_argument_vars": False, **arguments},
    }
    if HOST[1:] in script:
        task["environment"] = {HOST[1:]: "{{ inventory_hostname }}"}
    return task


def guard_task(
    files: RoleFiles, role: str, label: str, script: str, python: bool = False
) -> tuple[Task, dict[str, str]]:
    """The task that runs a guard, and the condition for the tasks after it."""
    variable = f"{role}_guard"
    options = {
        "register": variable,
        "changed_when": False,
        "failed_when": False,
        "check_mode": False,
    }
    task = script_task(files, f"Check {label}", f"{label}.guard", script, python)
    return task | options, {"when": f"{variable}.rc != 0"}
