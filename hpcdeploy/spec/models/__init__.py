"""The format of cluster.yaml.

The JSON Schema and the reference page are generated from these models.
"""

from typing import Annotated, Any, Literal, get_origin

from pydantic import Field, model_validator

from hpcdeploy.spec import values as v
from hpcdeploy.spec.models.base import SECTIONS, Arch, Model, Section, Sysctls, Variables
from hpcdeploy.spec.models.hosts import NodeGroup, Nvidia, Ssh
from hpcdeploy.spec.models.networks import Network, Switch
from hpcdeploy.spec.models.scheduler import Healing, Scheduler
from hpcdeploy.spec.models.software import Environment, Images, Software
from hpcdeploy.spec.models.storage import Storage
from hpcdeploy.spec.models.system import Directory, Extra, Monitoring, Packages, Time
from hpcdeploy.spec.models.users import User, UserGroup


class CheckOverride(Model):
    """A change to one check."""

    min: v.Text | None = Field(None, description="The lowest value that passes, with its unit.")
    skip: v.Text | None = Field(None, description="Why the check is not to run.")


class SecretVariable(Model):
    """A variable whose value is in no file but its own, and in no image."""

    file: v.HostPath = Field(description="The file on the controller that holds the value.")
    group: v.UserName = Field(description="The group whose members get it. A user's own will do.")


class ClusterFile(Model):
    """A GPU cluster."""

    version: Annotated[int, v.whole(1, 1)] = Field(description="The version of this format: 1.")
    name: v.Name = Field(description="The cluster's name.")
    os: v.SystemName | None = Field(None, description="The hosts' operating system.")
    arch: Arch = Field("x86_64", description="The hosts' processor.")
    connection: Literal["ssh", "local", "lab"] = Field("ssh", description="How hosts are reached.")
    become: bool = Field(
        True, description="Whether root is used. Without it only the prefix is written."
    )
    ssh: Ssh = Field(default_factory=Ssh.model_construct, description="SSH options.")
    manage: v.Many[Section] = Field(
        SECTIONS, description="What may be changed. The rest is checked and used."
    )
    networks: dict[v.Name, Network] = Field({}, description="Networks by name.")
    switches: dict[v.Name, Switch] = Field(
        {}, description="The switches of the network that jobs use, by name."
    )
    nodes: dict[v.Name, NodeGroup] = Field({}, description="Node groups by name.")
    nvlink_domains: dict[v.Name, v.Selector] | None = Field(
        None,
        description="The hosts of each rack that NVLink joins. "
        "By default a group of GB200 or GB300 fills racks of 72 GPUs in order.",
    )
    sets: dict[v.Name, v.Selector] = Field({}, description="Names for selections of hosts.")
    time: Time = Field(default_factory=Time.model_construct, description="Time synchronisation.")
    packages: Packages | None = Field(None, description="Repositories, mirrors and a proxy.")
    sysctls: Sysctls = Field(
        {}, description="Kernel settings, over those that follow from the networks."
    )
    nvidia: Nvidia | None = Field(None, description="The GPU driver.")
    storage: dict[v.Name, Storage] = Field({}, description="Shared file systems by name.")
    software: Software = Field(
        default_factory=Software.model_construct, description="The software's place."
    )
    groups: dict[v.UserName, UserGroup] = Field({}, description="Groups of users by name.")
    users: dict[v.UserName, User] = Field({}, description="Users by login name.")
    directory: Directory | None = Field(None, description="Further users, from LDAP.")
    scheduler: Scheduler | None = Field(None, description="The batch scheduler.")
    healing: Healing = Field(
        default_factory=Healing.model_construct, description="The limits of self-healing."
    )
    environments: dict[v.Name, Environment] = Field({}, description="Environments by name.")
    images: Images | None = Field(None, description="Apptainer images.")
    monitoring: Monitoring | None = Field(
        None, description="Prometheus, its exporters and its alerts."
    )
    extras: dict[v.Name, Extra] = Field(
        {}, description="The site's own packages, files and playbooks, by name."
    )
    variables: Variables = Field({}, description="Environment variables for jobs and checks.")
    secret_variables: dict[v.VariableName, SecretVariable] = Field(
        {}, description="Variables that hold a password or a token, for logins and their jobs."
    )
    checks: dict[v.Name, CheckOverride] = Field({}, description="Overrides by check id.")

    @model_validator(mode="before")
    @classmethod
    def _a_bare_section_is_empty(cls, data: Any) -> Any:
        """Deleting the last storage leaves `storage:`, which is not the same as no such key."""
        if not isinstance(data, dict):
            return data
        tables = [
            k for k, field in cls.model_fields.items() if get_origin(field.annotation) is dict
        ]
        return data | {key: {} for key in tables if key in data and data[key] is None}


def json_schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **ClusterFile.model_json_schema(),
    }
