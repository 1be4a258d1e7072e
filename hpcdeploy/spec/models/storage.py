"""File systems."""

import ipaddress
from typing import Annotated, Literal

from pydantic import Field

from hpcdeploy.spec import values as v
from hpcdeploy.spec.models.base import Model

FileSystem = Literal["xfs", "ext4"]
_Iqn = Annotated[
    str,
    v.matching(
        r"(iqn|eui|naa)\.[\w.:-]+", "an iSCSI name", "Write it as iqn.2020-01.org.example:a."
    ),
]
_Option = Annotated[
    str, v.matching(r"[\w.:/@=,+-]+", "a mount option", "Write it as in fstab, without spaces.")
]
_Server = Annotated[str, v.matching(r"\w[\w.:@,-]*", "a server", "Give a name or an address.")]


class Storage(Model):
    """A file system that is not on a host's own disks."""

    kind: Literal["nfs", "iscsi", "lustre", "beegfs", "external"] = Field(
        description="`external` is mounted by someone else, and only checked."
    )
    path: v.HostPath = Field(description="Where it is mounted.")
    server: _Server | None = Field(
        None,
        description=(
            "The NFS server, the iSCSI portal's address, Lustre's MGS or BeeGFS's management host."
        ),
    )
    export: (
        Annotated[str, v.matching(r"/?[\w./+@-]*", "an export", "Give a path, or Lustre's name.")]
        | None
    ) = Field(
        None,
        description=(
            "The folder on the NFS server, by default `path`; "
            "or the name of the Lustre file system."
        ),
    )
    nodes: v.Selector = Field(
        ("all",), description="The hosts that mount it. An iSCSI volume has one."
    )
    network: v.Name | None = Field(
        None,
        description=(
            "The network to an NFS server of the cluster. By default, the one that carries SSH."
        ),
    )
    no_root_squash: v.Selector = Field(
        (),
        description=(
            "The clients whose root stays root on an NFS server of the cluster. "
            "Root on one of them can become root on every host that uses these files."
        ),
    )
    options: v.Many[_Option] = Field((), description="Mount options, after the generated ones.")
    target: _Iqn | None = Field(None, description="The iSCSI target.")
    lun: Annotated[int, v.whole(0, 255)] = Field(
        0, description="The volume's number on the iSCSI target."
    )
    initiator: _Iqn | None = Field(
        None, description="The host's own iSCSI name, where the SAN asks for one."
    )
    filesystem: FileSystem = Field(
        "xfs", description="What the iSCSI volume holds. A blank one is formatted."
    )
    packages: v.Many[v.PackageName] | None = Field(
        None, description="The client's packages, if not the usual ones."
    )

    @property
    def portal(self) -> str:
        """An iSCSI `server`, with its port. Raises ValueError unless it is an address."""
        address, _, port = (
            (self.server or "").rpartition(":")
            if (self.server or "").count(":") == 1
            else ("", "", "")
        )
        parsed = ipaddress.ip_address(address or self.server or "")
        return f"{parsed if parsed.version == 4 else f'[{parsed}]'}:{int(port or 3260)}"
