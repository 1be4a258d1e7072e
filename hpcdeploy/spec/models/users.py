"""Local users and groups."""

from datetime import date

from pydantic import Field

from hpcdeploy.spec import values as v
from hpcdeploy.spec.models.base import Model


class UserGroup(Model):
    """A local group, which users join through their `groups`."""

    gid: v.Id | None = Field(
        None,
        description="Its id. Without one each host chooses its own, as for a package's group.",
    )
    folder: v.HostPath | None = Field(
        None, description="A project folder for its members alone. New files get the group."
    )


class User(Model):
    """A local account with the same ids on every host."""

    uid: v.Id = Field(description="The user id.")
    gid: v.Id | None = Field(
        None, description="The id of the user's own group. By default, the uid."
    )
    full_name: v.FullName | None = Field(None, description="The person's name.")
    home: v.HostPath | None = Field(None, description="By default, `/home/NAME`.")
    shell: v.HostPath = Field("/bin/bash", description="The login shell.")
    groups: v.Many[v.UserName] = Field(
        (), description="Groups to join: those under `groups`, or that every host has."
    )
    sudo: bool = Field(False, description="Whether the user may become root, with no password.")
    expires: v.Date | None = Field(
        None,
        description="The first day on which the user can neither log in nor start a job, as `2030-06-30`.",
    )
    ssh_keys: v.Many[v.PublicKey] = Field(
        (),
        description="Public keys, or .pub files that hold them. Those that the user added work too.",
    )
    account: v.Name | None = Field(
        None, description="The scheduler account that the user's jobs are charged to."
    )
    share: v.Count | None = Field(
        None, description="The user's weight in fair share, within each account. By default 1."
    )
    max_gpus: v.Count | None = Field(None, description="GPUs in use at once, in each account.")
    max_cpus: v.Count | None = Field(None, description="CPUs in use at once, in each account.")
    max_jobs: v.Count | None = Field(None, description="Jobs running at once, in each account.")
    max_time: v.Duration | None = Field(None, description="The longest job.")

    @property
    def limits(self) -> list[str]:
        """The keys that are set, and that only Slurm's accounts can hold."""
        keys = ("share", "max_gpus", "max_cpus", "max_jobs", "max_time")
        return [key for key in keys if getattr(self, key) is not None]

    @property
    def expiry_day(self) -> int | None:
        """In days since 1970, as in /etc/shadow."""
        return (self.expires - date(1970, 1, 1)).days if self.expires else None

    def home_of(self, name: str) -> str:
        return self.home or f"/home/{name}"
