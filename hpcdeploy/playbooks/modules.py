"""The arguments of Ansible's modules for resources that need no file of their role."""

from typing import Any

from hpcdeploy.agent.changes.accounts import Account
from hpcdeploy.state import resources as r


def attributes(resource: r.File | r.Folder) -> dict[str, str]:
    owners = (
        {"owner": resource.owner, "group": resource.group or resource.owner}
        if resource.owner
        else {}
    )
    return {**owners, "mode": f"{resource.mode:04o}"}


def install(installer: str, names: list[str]) -> dict[str, Any]:
    # No cache_valid_time: it takes a new host's empty lists for fresh ones.
    options = (
        {"update_cache": True, "install_recommends": False, "lock_timeout": 300}
        if installer == "apt"
        else {}
    )
    return {
        "name": f"Install {', '.join(names)}",
        f"ansible.builtin.{installer}": {"name": names, **options},
    }


def row(resource: r.Resource) -> list[Any]:
    """For `agent.changes.accounts`."""
    match resource:
        case r.User():
            day = str(resource.expiry_day or "")
            wanted = Account(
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
