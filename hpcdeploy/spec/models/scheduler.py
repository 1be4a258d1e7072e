"""The batch scheduler and its users."""

import posixpath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetPydanticSchema

from hpcdeploy import catalog
from hpcdeploy.spec import values as v
from hpcdeploy.spec.models.base import Model, Settings

_PATTERN = 'Write it as "openpbs-{part}".'
_Rank = Annotated[int, v.whole(0, 1023)]


class Account(Model):
    """A Slurm account. Its limits are for all its jobs together."""

    share: v.Count = Field(
        1, description="Its weight in fair share, among those with the same parent."
    )
    parent: v.Name | None = Field(None, description="The account that it is a part of.")
    users: v.Many[v.UserName] = Field(
        (), description="Members besides those whose `account` it is, as from LDAP."
    )
    qos: v.Many[v.Name] = Field(
        (), description="Those that its jobs may have, the default first. By default `normal`."
    )
    max_gpus: v.Count | None = Field(None, description="GPUs in use at once.")
    max_cpus: v.Count | None = Field(None, description="CPUs in use at once.")
    max_jobs: v.Count | None = Field(None, description="Jobs running at once.")
    max_time: v.Duration | None = Field(None, description="The longest job.")
    gpu_hours: Annotated[int, v.whole(1, 10**9)] | None = Field(
        None, description="Its budget for each `budget_period`. Once spent, it gets no GPU."
    )


class Qos(Model):
    """A quality of service in Slurm. Its limits are for each user."""

    priority: _Rank = Field(0, description="Jobs with a higher one go first.")
    max_gpus: v.Count | None = Field(None, description="GPUs in use at once.")
    max_cpus: v.Count | None = Field(None, description="CPUs in use at once.")
    max_jobs: v.Count | None = Field(None, description="Jobs running at once.")
    max_queued: v.Count | None = Field(None, description="Jobs queued or running.")
    max_time: v.Duration | None = Field(None, description="The longest job.")


class Partition(Model):
    """A queue."""

    nodes: v.Selector = Field(("all",), description="Its hosts. Only compute hosts count.")
    max_time: v.Duration | None = Field(
        None, description="The longest job, as `30m`, `12:00:00` or `2-00:00:00`."
    )
    default: bool = Field(
        False, description="Whether jobs go here unless they name another partition."
    )
    priority: _Rank = Field(
        0, description="On shared hosts, the jobs of a partition with a higher one go first."
    )
    preempt: Literal["requeue", "cancel"] | None = Field(
        None,
        description=(
            "What becomes of its jobs when a partition of higher priority needs their hosts."
        ),
    )
    settings: Settings = Field({}, description="Native keys for the partition's definition.")


def _files_by_name(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    files: dict[str, str] = {}
    for path in map(v.text, v.as_list(value)):
        if (other := files.setdefault(name := posixpath.basename(path), path)) != path:
            raise ValueError(
                f"{other} and {path} would both become {name}. "
                "Keep one, or give a map from name to path."
            )
    return files


def _map_or_list(schema: Any, handler: Any) -> dict[str, Any]:
    return {
        "anyOf": [
            handler(schema),
            {"type": "array", "items": {"type": "string"}},
            {"type": "string"},
        ]
    }


class Scheduler(Model):
    """The batch scheduler."""

    kind: Literal["slurm", "pbs", "gridengine", "none"] = Field("slurm", description="Which one.")
    version: v.Dotted | None = Field(
        None,
        description="Slurm's release. If the hosts have an earlier one, `apply` upgrades them.",
    )
    uid: v.Id = Field(catalog.SLURM_UID, description="The id of the user `slurm` on every host.")
    gid: v.Id | None = Field(None, description="The id of its group. By default, the uid.")
    containers: Literal["pyxis"] | None = Field(
        None,
        description=(
            "`pyxis` gives `srun --container-image`, with Pyxis and Enroot from your repositories."
        ),
    )
    cgroups: bool | None = Field(
        None,
        description=(
            "Whether cgroups confine jobs. "
            "By default they do, except in the lab. Before Slurm 22.05 it has to be set."
        ),
    )
    nvml: bool = Field(
        False,
        description="Whether Slurm finds GPUs through NVML, and so records how busy they are.",
    )
    health_check: v.DurationOrOff | None = Field(
        None,
        description=(
            "How often each node checks itself, or `off` for no healing. "
            "By default 5m, where hpcdeploy manages Slurm on the controller and on all nodes."
        ),
    )
    node_access: Literal["open", "jobs"] = Field(
        "jobs",
        description="With `jobs`, Slurm's users can log in only to nodes where they have a job.",
    )
    partitions: dict[v.Name, Partition] = Field(
        {}, description="By default one, `batch`, with every compute host."
    )
    accounting: bool = Field(
        False, description="Whether slurmdbd records jobs. `accounts` and `qos` turn it on too."
    )
    accounts: dict[v.Name, Account] = Field({}, description="Accounts, for fair share and limits.")
    budget_period: Literal["weekly", "monthly", "quarterly", "yearly"] = Field(
        "monthly", description="How often accounts' `gpu_hours` start afresh."
    )
    qos: dict[v.Name, Qos] = Field(
        {}, description="Qualities of service. `normal` is always there."
    )
    packages: (
        Annotated[str, v.matching(r"(\w|\{part\})([\w.+-]|\{part\})*", "a package", _PATTERN)]
        | None
    ) = Field(
        None,
        description=(
            "The name of its packages, where they are not the distribution's. `{part}` stands for "
            "`client`, `slurmd` and so on, or for OpenPBS's `server`, `execution` and `client`."
        ),
    )
    settings: Settings = Field({}, description="Native keys, over the generated defaults.")
    secret_settings: dict[Literal["JobCompPass"], v.HostPath] = Field(
        {}, description="Slurm's keys that hold a password, each with its file on the controller."
    )
    files: Annotated[
        dict[v.Name, v.Text],
        BeforeValidator(_files_by_name),
        GetPydanticSchema(get_pydantic_json_schema=_map_or_list),
    ] = Field(
        {},
        description=(
            "Further files for its configuration folder: paths, or a map from name to path."
        ),
    )


class Healing(Model):
    """What is done with no person behind it, when `scheduler.health_check` finds a fault."""

    max_out: Annotated[
        str, v.matching(r"[1-9][0-9]{0,4}|([1-9][0-9]?|100) ?%", "a share", "Write it as 10% or 4.")
    ] = Field(
        "10%",
        description=(
            "The brake: how many nodes may be out for faults that do not break jobs, or be "
            "rebooted at once. It is at least one."
        ),
    )
    reboot: bool = Field(
        False,
        description="Whether a node gets one reboot for a GPU fault that a reset may cure, "
        "and a frozen node with `bmc` one power cycle.",
    )
    frozen_after: v.Duration = Field(
        v.Seconds(1200),
        json_schema_extra={"default": "20m"},
        description="How long a node is silent before that power cycle. "
        "Keep it longer than a boot.",
    )
    load_test: v.DurationOrOff = Field(
        v.Seconds(86400),
        json_schema_extra={"default": "1d"},
        description="How often an idle node's GPUs are loaded, or `off`.",
    )

    def most_nodes(self, nodes: int) -> int:
        if self.max_out.endswith("%"):
            return max(nodes * int(self.max_out.removesuffix("%")) // 100, 1)
        return int(self.max_out)
