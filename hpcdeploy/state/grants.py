"""What a user is given besides the account, by the ids that hosts' records list it under."""

from typing import NamedTuple

from hpcdeploy.state.resources import File, Home, JobKey, Resource, ResourceId, User, UserGroup

KEYS_FOLDER = "/etc/ssh/hpcdeploy-keys"
_SUDO_FILES = "/etc/sudoers.d/hpcdeploy-"


def keys_file(user: str) -> str:
    return f"{KEYS_FOLDER}/{user}"


def sudo_file(user: str) -> str:
    # sudo skips a file with a dot in its name.
    return _SUDO_FILES + user.replace(".", "+")


def is_per_user(resource: Resource) -> bool:
    """Whether every user has one, so that many are read and made at once."""
    if isinstance(resource, File):
        return resource.name.startswith(keys_file(""))
    return isinstance(resource, User | Home | JobKey)


class Membership(NamedTuple):
    user: str
    group: str

    @classmethod
    def of(cls, resource_id: ResourceId) -> "Membership":
        return cls(*resource_id.name.split(":", 1))

    @property
    def id(self) -> ResourceId:
        return ResourceId.of("membership", f"{self.user}:{self.group}")


class Number(NamedTuple):
    """A uid or a gid. These are never removed, so a host knows whose a number has been."""

    kind: str
    value: int
    holder: str

    @classmethod
    def of(cls, resource_id: ResourceId) -> "Number":
        value, holder = resource_id.name.split(":", 1)
        return cls(resource_id.kind, int(value), holder)

    @property
    def id(self) -> ResourceId:
        return ResourceId.of(self.kind, f"{self.value}:{self.holder}")


def numbers(resource: User | UserGroup) -> list[Number]:
    if isinstance(resource, UserGroup):
        return [Number("gid", resource.gid, resource.name)] if resource.gid else []
    if not resource.home:
        return []
    return [Number("uid", resource.uid, resource.name), Number("gid", resource.gid, resource.name)]


def of(user: User) -> list[ResourceId]:
    """Those that are part of the account: its memberships and its expiry date."""
    ids = [Membership(user.name, group).id for group in user.groups]
    return ids if user.expiry_day is None else [*ids, ResourceId.of("expiry", user.name)]


def holder(resource_id: ResourceId) -> str | None:
    """The user whose account or grant it is."""
    if resource_id.kind in ("user", "expiry"):
        return resource_id.name
    if resource_id.kind == "membership":
        return Membership.of(resource_id).user
    for start in (keys_file(""), _SUDO_FILES):
        if resource_id.kind == "file" and resource_id.name.startswith(start):
            return resource_id.name.removeprefix(start).replace("+", ".")
    return None
