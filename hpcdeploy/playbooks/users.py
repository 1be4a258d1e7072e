"""One task for the accounts, keys or homes of many users."""

import json
from collections.abc import Sequence
from typing import Any

from hpcdeploy.agent.changes import accounts
from hpcdeploy.playbooks.role_files import RoleFiles
from hpcdeploy.playbooks.scripts import Task, script_task
from hpcdeploy.remote import packer
from hpcdeploy.state import resources as r


def users_task(files: RoleFiles, role: str, batch: Sequence[r.Resource]) -> Task:
    rows = ",\n".join(json.dumps(row(resource)) for resource in batch)
    program = f"{packer.pack(accounts.__name__)}sys.exit(main(sys.argv[1] == 'True'))"
    name = f"Set up {batch[0].name}" + (f" and {len(batch) - 1} more" if batch[1:] else "")
    stdin = files.shared_text("users", f"[{rows}]\n")
    task = script_task(files, name, "users", program, python=True, stdin=stdin)
    task["ansible.builtin.command"]["argv"].append("{{ ansible_check_mode | string }}")
    said = f"{role}_users"
    task["register"] = said
    task["changed_when"] = f"{said}.rc != 0 or ({said}.stdout | from_json).changed > 0"
    task["check_mode"] = False
    if isinstance(batch[0], r.Command):
        task["ignore_errors"] = True
    return task


def row(resource: r.Resource) -> list[Any]:
    """For `agent.changes.accounts`."""
    match resource:
        case r.User():
            day = str(resource.expiry_day or "")
            wanted = accounts.Account(
                resource.name,
                resource.uid,
                resource.gid,
                resource.home,
                resource.shell,
                resource.groups,
                full_name=resource.full_name or None,
                expiry_day=day if day or resource.unlock else None,
            )
            return [resource.id, "account", *wanted]
        case r.File():
            return [resource.id, "keys", resource.name, (resource.content or b"").decode()]
        case r.Home():
            return [resource.id, "home", resource.home, resource.uid, resource.gid]
        case r.JobKey():
            owner = (resource.home, resource.uid, resource.gid)
            return [resource.id, "job_key", *owner, resource.key, resource.options]
    raise TypeError(resource.id)
