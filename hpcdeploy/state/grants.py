"""What a user is given besides the account, by the ids that hosts' records list it under."""

from hpcdeploy.state.resources import User, UserGroup

KEYS_FOLDER = "/etc/ssh/hpcdeploy-keys"
_SUDO_FILES = "/etc/sudoers.d/hpcdeploy-"


def keys_file(user: str) -> str:
    return f"{KEYS_FOLDER}/{user}"


def sudo_file(user: str) -> str:
    # sudo skips a file with a dot in its name.
    return _SUDO_FILES + user.replace(".", "+")


def membership(user: str, group: str) -> str:
    return f"membership:{user}:{group}"


def numbers(resource: User | UserGroup) -> list[str]:
    """As `uid:2001:ada`. These are never removed, so a host knows whose a number has been."""
    if isinstance(resource, UserGroup):
        return [f"gid:{resource.gid}:{resource.name}"] if resource.gid else []
    if not resource.home:
        return []
    return [f"uid:{resource.uid}:{resource.name}", f"gid:{resource.gid}:{resource.name}"]


def of(user: User) -> list[str]:
    """Those that are part of the account: `membership:USER:GROUP` and `expiry:USER`."""
    ids = [membership(user.name, group) for group in user.groups]
    return ids if user.expiry_day is None else [*ids, f"expiry:{user.name}"]


def holder(resource_id: str) -> str | None:
    """The user whose account or grant it is."""
    kind, _, name = resource_id.partition(":")
    if kind in ("user", "membership", "expiry"):
        return name.partition(":")[0]
    for start in (keys_file(""), _SUDO_FILES):
        if kind == "file" and name.startswith(start):
            return name.removeprefix(start).replace("+", ".")
    return None
