"""The format of cluster.yaml. The JSON Schema and the reference page are generated from these models."""

import posixpath
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, model_validator
from pydantic_core import core_schema

from hpcdeploy.spec import values as v

Section = Literal["base", "network", "storage", "users", "nvidia", "scheduler", "environments", "images"]
Role = Literal["controller", "login", "compute", "storage"]
Arch = Literal["x86_64", "aarch64"]
SECTIONS: tuple[Section, ...] = get_args(Section)

Variables = dict[v.VariableName, v.Text]
Settings = dict[v.SettingName, v.Text]


class Model(BaseModel):
    # Deferred, so that only the root builds a validator.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_omitted(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        return {} if data is None else data


_Login = Annotated[str, v.matching(r"\w[\w.@-]*", "a login name", "Use letters, digits and . _ @ - only.")]
_Jump = Annotated[str, v.matching(r"[\w\[][\w.@:,\[\]-]*", "a jump host", "Write it as [user@]host[:port].")]
_Pattern = Annotated[
    str, v.matching(r"(\w|\{name\})([\w.:-]|\{name\})*", "a host pattern", 'Write it as "{name}.example.org".')
]
_Interface = Annotated[str, v.matching(r"\w[\w.-]{0,14}", "an interface name", "Use up to 15 letters and digits.")]


class Ssh(Model):
    """How hosts are reached. Your SSH configuration and known hosts apply too."""

    user: _Login | None = Field(None, description="The login. Unless it is root, it needs sudo without a password.")
    port: v.Count | None = Field(None, description="The port of sshd.")
    identity_file: v.Text | None = Field(None, description="The private key to log in with.")
    jump: _Jump | None = Field(None, description="A jump host, as for `ssh -J`.")
    gateway: v.Text | None = Field(
        None, description="A host of the cluster with ClusterShell, which reaches the others for this machine."
    )
    host: _Pattern | None = Field(None, description="The name to connect to; `{name}` stands for the host's.")
    network: v.Name | None = Field(None, description="The network to connect over. Needed when there are several.")


class Network(Model):
    """An IP network. A host is on it when it has an address there."""

    kind: Literal["ethernet", "roce", "infiniband", "omnipath"] = Field("ethernet", description="The kind of link.")
    subnet: v.Subnet = Field(description="The IPv4 or IPv6 subnet.")
    mtu: Annotated[int, v.whole(576, 65536)] | None = Field(None, description="The MTU to set and check.")
    interface: _Interface | None = Field(
        None, description="The interface to give the address to. Without it, the subnet finds the interface."
    )
    adapters: v.Hosts | None = Field(None, description="The RDMA adapters, as `mlx5_[0-7]`.")
    speed: v.Bandwidth | None = Field(None, description="The speed of one link, as `400Gb/s`.")


class Cpus(Model):
    """The long form of `cpus`."""

    sockets: v.Count = Field(1, description="Sockets in a host.")
    cores: v.Count = Field(description="Cores in a socket.")
    threads: v.Count = Field(1, description="Threads in a core.")


def _count_or_layout(_type: Any, handler: Any) -> Any:
    # Not a union, which would report each mistake once for each form.
    return core_schema.tagged_union_schema(
        {"[count]": handler.generate_schema(v.Count), "[layout]": handler.generate_schema(Cpus)},
        lambda value: "[layout]" if isinstance(value, dict) else "[count]",
    )


class Gpus(Model):
    """GPUs of one model in each host of a group."""

    model: v.Text = Field(description="A name from the catalogue, as `h100-sxm`, or the one that nvidia-smi prints.")
    count: Annotated[int, v.whole(1, 256)] = Field(1, description="How many each host has.")
    type: v.Name | None = Field(None, description="The scheduler's name for them, as in `--gres=gpu:TYPE:1`.")


class NodeGroup(Model):
    """Hosts with the same roles and hardware. Omitted hardware is unknown, not absent."""

    hosts: v.Hosts = Field(description="Names and ranges, as `gpu[01-64]`. A host is in exactly one group.")
    roles: v.Many[Role] = Field(("compute",), description="What the hosts do.")
    addresses: dict[v.Name, v.Addresses] = Field(
        {}, description="For each network: an address, a map from host to address, or `BASE + n`."
    )
    cpus: Annotated[int | Cpus, GetPydanticSchema(_count_or_layout)] | None = Field(
        None, description="The number of logical CPUs, or their layout."
    )
    memory: v.Size | None = Field(None, description="The RAM of a host, as `512GiB`.")
    gpus: v.Many[Gpus] = Field((), description="The GPUs of a host, in device order.")
    scratch: v.HostPath | None = Field(None, description="Local scratch space.")
    os: v.SystemName | None = Field(None, description="Overrides the cluster's `os`.")
    arch: Arch | None = Field(None, description="Overrides the cluster's `arch`.")
    ssh: Ssh | None = Field(None, description="Overrides the cluster's `ssh`, key by key.")
    manage: v.Many[Section] | None = Field(None, description="Overrides the cluster's `manage`.")
    settings: Settings = Field({}, description="Native keys for the scheduler's node definition.")
    variables: Variables = Field({}, description="Environment variables for jobs and checks on these hosts.")

    @property
    def cpu_count(self) -> int | None:
        return self.cpus.sockets * self.cpus.cores * self.cpus.threads if isinstance(self.cpus, Cpus) else self.cpus

    @property
    def gpu_count(self) -> int:
        return sum(gpus.count for gpus in self.gpus)


class Nvidia(Model):
    """The NVIDIA driver of hosts with GPUs."""

    driver: v.Dotted = Field(description="A branch, as `580`, or a full version.")


class Storage(Model):
    """A file system that hosts share."""

    kind: Literal["nfs", "external"] = Field(description="`external` is mounted by someone else, and only checked.")
    path: v.HostPath = Field(description="Where it is mounted.")
    server: v.Text | None = Field(None, description="The host that exports it, for `nfs`.")
    nodes: v.Selector = Field(("all",), description="The hosts that mount it.")


class Software(Model):
    """Where software goes, and where it comes from."""

    prefix: Annotated[str, v.parsed(v.plain_path, {"type": "string"})] = Field(
        "/opt/hpcdeploy",
        description="Holds environments, images and modulefiles. With `connection: local` it may be relative or "
        "start with `~`.",
    )
    channels: v.Many[v.Text] = Field(("conda-forge",), description="Conda channels, the most preferred first.")


class Time(Model):
    """Time synchronisation. Every host follows the controller as well as its own sources."""

    servers: v.Many[Annotated[str, v.matching(r"\w[\w.:-]*", "a server", "Give a name or an address.")]] = Field(
        (), description="NTP servers to add to those of the distribution."
    )


class User(Model):
    """A local account with the same ids on every host."""

    uid: v.Id = Field(description="The user id.")
    gid: v.Id | None = Field(None, description="The id of the user's own group. By default, the uid.")
    home: v.HostPath | None = Field(None, description="By default, `/home/NAME`.")
    shell: v.HostPath = Field("/bin/bash", description="The login shell.")
    groups: v.Many[v.UserName] = Field((), description="Existing groups to join.")
    ssh_keys: v.Many[v.PublicKey] = Field((), description="Public keys. Keys that the user added are kept.")
    account: v.Name | None = Field(None, description="The scheduler account that the user's jobs are charged to.")


class Account(Model):
    """A scheduler account."""

    share: v.Count = Field(1, description="Its weight in fair share.")


class Partition(Model):
    """A queue."""

    nodes: v.Selector = Field(("all",), description="Its hosts. Only compute hosts count.")
    max_time: v.Duration | None = Field(None, description="The longest job, as `30m`, `12:00:00` or `2-00:00:00`.")
    default: bool = Field(False, description="Whether jobs go here unless they name another partition.")
    settings: Settings = Field({}, description="Native keys for the partition's definition.")


def _files_by_name(value: Any) -> Any:
    return value if isinstance(value, dict) else {posixpath.basename(v.text(path)): path for path in v.as_list(value)}


def _map_or_list(schema: Any, handler: Any) -> dict[str, Any]:
    return {"anyOf": [handler(schema), {"type": "array", "items": {"type": "string"}}, {"type": "string"}]}


class Scheduler(Model):
    """The batch scheduler."""

    kind: Literal["slurm", "pbs", "gridengine", "none"] = Field("slurm", description="Which one.")
    version: v.Dotted | None = Field(None, description="Its version, where the packages are not the distribution's.")
    cgroups: bool | None = Field(
        None,
        description="Whether cgroups confine jobs. By default they do, except in the lab and before Slurm 22.05.",
    )
    health_check: v.Duration | None = Field(
        None, description="How often each node runs the quick local checks, and drains itself if one fails."
    )
    partitions: dict[v.Name, Partition] = Field({}, description="By default one, `batch`, with every compute host.")
    accounts: dict[v.Name, Account] = Field({}, description="Accounts for fair share.")
    settings: Settings = Field({}, description="Native keys, over the generated defaults.")
    files: Annotated[
        dict[v.Name, v.Text], BeforeValidator(_files_by_name), GetPydanticSchema(get_pydantic_json_schema=_map_or_list)
    ] = Field({}, description="Further files for its configuration folder: paths, or a map from name to path.")


class Environment(Model):
    """A locked conda environment, which users get with `module load NAME`."""

    recipe: v.Text | None = Field(None, description="A recipe to start from: its name, or its folder, as `./md`.")
    packages: v.Many[v.Text] = Field((), description="Conda packages, as `numpy` or `python=3.12`.")
    pip: v.Many[v.Text] = Field((), description="Wheels from PyPI, each written as a line of requirements.txt.")
    file: v.Text | None = Field(None, description="An environment.yml to start from.")
    cuda: v.Cuda | None = Field(
        None, description="A version, or `none` for the CPU. By default the newest that its hosts can run."
    )
    nodes: v.Selector | None = Field(None, description="Its hosts. By default, all but those that only serve storage.")
    variables: Variables = Field({}, description="Environment variables that loading it sets.")


class ImageBuild(Model):
    """An Apptainer image of an environment."""

    environment: v.Name = Field(description="The environment that it holds.")
    base: v.Text | None = Field(None, description="A URI, a SIF or a folder. By default the official image of `os`.")


class Images(Model):
    """Apptainer images."""

    registry: v.Text | None = Field(None, description="Where built images go, as `oras://HOST/PATH`.")
    https: bool = Field(True, description="Whether the registry's host speaks HTTPS.")
    public_key: v.Text | None = Field(
        None, description="A PEM file. What is pulled from the registry must be signed with its private key."
    )
    build: dict[v.Name, ImageBuild] = Field({}, description="Images to build.")
    pull: dict[v.Name, v.Text] = Field({}, description="The URIs of prebuilt images.")


class CheckOverride(Model):
    """A change to one check."""

    min: v.Text | None = Field(None, description="The lowest value that passes, with its unit.")
    skip: v.Text | None = Field(None, description="Why the check is not to run.")


class ClusterFile(Model):
    """A GPU cluster."""

    version: Annotated[int, v.whole(1, 1)] = Field(description="The version of this format: 1.")
    name: v.Name = Field(description="The cluster's name.")
    os: v.SystemName | None = Field(None, description="The hosts' operating system.")
    arch: Arch = Field("x86_64", description="The hosts' processor.")
    connection: Literal["ssh", "local", "lab"] = Field("ssh", description="How hosts are reached.")
    become: bool = Field(True, description="Whether root is used. Without it only the prefix is written.")
    ssh: Ssh = Field(default_factory=Ssh.model_construct, description="SSH options.")
    manage: v.Many[Section] = Field(SECTIONS, description="What may be changed. The rest is checked and used.")
    networks: dict[v.Name, Network] = Field({}, description="Networks by name.")
    nodes: dict[v.Name, NodeGroup] = Field({}, description="Node groups by name.")
    sets: dict[v.Name, v.Selector] = Field({}, description="Names for selections of hosts.")
    time: Time = Field(default_factory=Time.model_construct, description="Time synchronisation.")
    nvidia: Nvidia | None = Field(None, description="The GPU driver.")
    storage: dict[v.Name, Storage] = Field({}, description="Shared file systems by name.")
    software: Software = Field(default_factory=Software.model_construct, description="The software's place.")
    users: dict[v.UserName, User] = Field({}, description="Users by login name.")
    scheduler: Scheduler | None = Field(None, description="The batch scheduler.")
    environments: dict[v.Name, Environment] = Field({}, description="Environments by name.")
    images: Images | None = Field(None, description="Apptainer images.")
    variables: Variables = Field({}, description="Environment variables for jobs and checks.")
    checks: dict[v.Name, CheckOverride] = Field({}, description="Overrides by check id.")


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **ClusterFile.model_json_schema()}
