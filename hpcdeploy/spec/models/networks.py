"""The networks between hosts."""

from typing import Annotated, Literal

from pydantic import Field

from hpcdeploy.spec import values as v
from hpcdeploy.spec.models.base import Model

_Interface = Annotated[
    str, v.matching(r"\w[\w.-]{0,14}", "an interface name", "Use up to 15 letters and digits.")
]


class Network(Model):
    """An IP network. A host is on it when it has an address there."""

    kind: Literal["ethernet", "roce", "infiniband", "omnipath"] = Field(
        "ethernet", description="The kind of link."
    )
    subnet: v.Subnet = Field(description="The IPv4 or IPv6 subnet.")
    mtu: Annotated[int, v.whole(576, 65536)] | None = Field(
        None, description="The MTU to set and check."
    )
    interface: _Interface | None = Field(
        None,
        description=(
            "The interface to give the address to. Without it, the subnet finds the interface."
        ),
    )
    adapters: v.Hosts | None = Field(None, description="The RDMA adapters, as `mlx5_[0-7]`.")
    speed: v.Bandwidth | None = Field(None, description="The speed of one link, as `400Gb/s`.")
    subnet_manager: v.Selector | None = Field(
        None,
        description="The hosts that run OpenSM, or Omni-Path's fabric manager, if no switch does.",
    )


class Switch(Model):
    """A switch, so that Slurm can keep a job's nodes close together."""

    nodes: v.Selector | None = Field(None, description="The hosts that are cabled to it.")
    switches: v.Many[v.Name] = Field((), description="Or the switches below it.")
