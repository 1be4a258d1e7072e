"""Node groups, their hardware, and how they are reached."""

from typing import Annotated, Any, Literal

from pydantic import Field, GetPydanticSchema
from pydantic_core import core_schema

from hpcdeploy.spec import values as v
from hpcdeploy.spec.models.base import Arch, Model, Role, Section, Settings, Sysctls, Variables

# The kernel keeps some of a host's RAM, and not the same amount at each boot.
USABLE_MEMORY = 0.95
_Login = Annotated[
    str, v.matching(r"\w[\w.@-]*", "a login name", "Use letters, digits and . _ @ - only.")
]
_Jump = Annotated[
    str, v.matching(r"[\w\[][\w.@:,\[\]-]*", "a jump host", "Write it as [user@]host[:port].")
]
_Pattern = Annotated[
    str,
    v.matching(
        r"(\w|\{name\})([\w.:-]|\{name\})*", "a host pattern", 'Write it as "{name}.example.org".'
    ),
]


class Ssh(Model):
    """How hosts are reached. Your SSH configuration and known hosts apply too."""

    user: _Login | None = Field(
        None, description="The login. Unless it is root, it needs sudo without a password."
    )
    port: v.Count | None = Field(None, description="The port of sshd.")
    identity_file: v.Text | None = Field(None, description="The private key to log in with.")
    jump: _Jump | None = Field(None, description="A jump host, as for `ssh -J`.")
    gateway: v.Text | None = Field(
        None,
        description="A host of the cluster with ClusterShell, "
        "which reaches the others for this machine.",
    )
    host: _Pattern | None = Field(
        None, description="The name to connect to; `{name}` stands for the host's."
    )
    network: v.Name | None = Field(
        None, description="The network to connect over. Needed when there are several."
    )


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

    model: v.Text = Field(
        description="A name from the catalogue, as `h100-sxm`, or the one that nvidia-smi prints."
    )
    count: Annotated[int, v.whole(1, 256)] = Field(1, description="How many each host has.")
    type: v.Name | None = Field(
        None, description="The scheduler's name for them, as in `--gres=gpu:TYPE:1`."
    )
    mig: v.Many[
        Annotated[str, v.matching(r"[1-7]g\.[0-9]{1,3}gb", "a MIG profile", "Write it as 3g.40gb.")]
    ] = Field((), description="The MIG instances that each is split into, as `[3g.40gb, 3g.40gb]`.")


class Bmc(Model):
    """The hosts' BMCs, for `node power` and healing. The controller reaches them."""

    address: v.Addresses = Field(
        description="An address, a map from host to address, or `BASE + n`."
    )
    user: _Login = Field(description="The BMC's login.")
    password_file: v.HostPath = Field(description="A file on the controller with its password.")
    protocol: Literal["ipmi", "redfish"] = Field("ipmi", description="What the BMC is asked in.")
    port: v.Count | None = Field(None, description="By default 623 for IPMI and 443 for Redfish.")
    certificates: v.HostPath | None = Field(
        None,
        description="For Redfish: a PEM file on the controller with each BMC's own certificate, "
        "or with their CA's. By default the system's CAs are trusted.",
    )


class NodeGroup(Model):
    """Hosts with the same roles and hardware. Omitted hardware is unknown, not absent."""

    hosts: v.Hosts = Field(
        description="Names and ranges, as `gpu[01-64]`. A host is in exactly one group."
    )
    roles: v.Many[Role] = Field(("compute",), description="What the hosts do.")
    addresses: dict[v.Name, v.Addresses] = Field(
        {}, description="For each network: an address, a map from host to address, or `BASE + n`."
    )
    cpus: Annotated[int | Cpus, GetPydanticSchema(_count_or_layout)] | None = Field(
        None, description="The number of logical CPUs, or their layout."
    )
    memory: v.Size | None = Field(None, description="The RAM of a host, as `512GiB`.")
    gpus: v.Many[Gpus] = Field((), description="The GPUs of a host, in device order.")
    scratch: v.HostPath | None = Field(
        None, description="Local scratch space. Each Slurm job gets a folder there."
    )
    scratch_device: v.HostPath | None = Field(
        None,
        description="The disk to mount there. It gets XFS if it is blank.",
    )
    python: v.Text | None = Field(
        None, description="The command of a Python with PyTorch, with which the checks load GPUs."
    )
    sysctls: Sysctls = Field({}, description="Kernel settings, over the cluster's.")
    os: v.SystemName | None = Field(None, description="Overrides the cluster's `os`.")
    arch: Arch | None = Field(None, description="Overrides the cluster's `arch`.")
    ssh: Ssh | None = Field(None, description="Overrides the cluster's `ssh`, key by key.")
    bmc: Bmc | None = Field(None, description="How their power is switched.")
    manage: v.Many[Section] | None = Field(None, description="Overrides the cluster's `manage`.")
    settings: Settings = Field({}, description="Native keys for the scheduler's node definition.")
    variables: Variables = Field(
        {}, description="Environment variables for jobs and checks on these hosts."
    )

    @property
    def cpu_count(self) -> int | None:
        return (
            self.cpus.sockets * self.cpus.cores * self.cpus.threads
            if isinstance(self.cpus, Cpus)
            else self.cpus
        )

    @property
    def has_mig(self) -> bool:
        return any(gpus.mig for gpus in self.gpus)

    @property
    def gpu_count(self) -> int:
        return sum(gpus.count for gpus in self.gpus)


class Nvidia(Model):
    """The NVIDIA driver of hosts with GPUs."""

    driver: v.Dotted = Field(description="A branch, as `580`, or a full version.")
    repository: v.Url | None = Field(
        None,
        description="NVIDIA's CUDA repositories or their mirror: "
        "the folder that holds `rhel9` and `ubuntu2404`. "
        "By default the packages are the distribution's.",
    )
    modules: Literal["open", "proprietary"] | None = Field(
        None,
        description="The kernel modules. By default open, where every GPU of the host takes them.",
    )
    fabric_manager: bool | None = Field(
        None, description="By default it runs where the GPUs come with NVSwitches."
    )
    peermem: bool | None = Field(
        None,
        description="Whether nvidia-peermem is loaded. "
        "By default it is tried on hosts of an RDMA network.",
    )
    dcgm: bool = Field(False, description="Whether DCGM runs. It needs `repository`.")
