"""The arguments of Ansible's modules for resources that need no file of their role."""

from typing import Any

from hpcdeploy.playbooks.emit import Literal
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


def user(user: r.User) -> list[dict[str, Any]]:
    arguments: dict[str, Any] = {
        "name": user.name,
        "uid": user.uid,
        "group": user.name,
        "create_home": False,
    }
    arguments |= (
        {"home": user.home, "shell": user.shell}
        if user.home
        else {"system": True, "home": "/nonexistent"}
    )
    arguments.setdefault("shell", "/usr/sbin/nologin")
    arguments |= {"groups": list(user.groups), "append": True} if user.groups else {}
    if user.full_name:
        arguments["comment"] = Literal(user.full_name)
    if user.expiry_day is not None:
        arguments["expires"] = user.expiry_day * 86400
    elif user.unlock:
        arguments["expires"] = -1
    return [
        {
            "name": f"Create the group {user.name}",
            "ansible.builtin.group": {"name": user.name, "gid": user.gid},
        },
        {"name": f"Create the user {user.name}", "ansible.builtin.user": arguments},
    ]
