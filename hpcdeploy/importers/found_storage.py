"""Shared file systems and scratch space, from each host's table of mounts."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hpcdeploy.importers import odd_hosts
from hpcdeploy.importers.site import Selection, Site, as_name, unused

_SHARED = (
    *(
        "nfs",
        "nfs4",
        "lustre",
        "gpfs",
        "beegfs",
        "ceph",
        "cifs",
        "smb3",
        "wekafs",
        "panfs",
        "virtiofs",
        "9p",
    ),
    *("fuse.ceph-fuse", "fuse.glusterfs", "fuse.juicefs", "fuse.quobyte", "fuse.daos"),
)
_LOCAL = ("ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay")
_SYSTEM = re.compile(r"/$|/(proc|sys|dev|run|etc|boot|usr/lib|var/lib)(/|$)")
_SCRATCH = re.compile(r".*(scratch|/raid$|/local$|/nvme)")
_PLAIN = re.compile(r"[\w./+@-]+")


class Mount(NamedTuple):
    id: str
    parent: str
    device: str
    # The folder of the file system that is mounted.
    root: str
    path: str
    type: str
    source: str


def read_mounts(mountinfo: str) -> list[Mount]:
    rows = re.findall(r"^(\S+) (\S+) (\S+) (\S+) (\S+) .*? - (\S+) (\S*)", mountinfo, re.MULTILINE)
    return [Mount(*row) for row in rows]


def add_storage(site: Site, tables: Mapping[str, str]) -> None:
    holders: dict[str, dict[str, Mount]] = {}
    for host, mountinfo in tables.items():
        mounts = read_mounts(mountinfo)
        by_id = {mount.id: mount for mount in mounts}
        whole = {mount.device for mount in mounts if mount.root == "/" or mount.path == "/"}
        for mount in {
            mount.path: mount for mount in mounts if not _SYSTEM.match(mount.path)
        }.values():
            parent = by_id.get(mount.parent)
            # What an automounter mounts below its folder, such as one user's home, comes and goes.
            if parent and parent.type == "autofs" and parent.path != mount.path:
                continue
            # A container gets folders of a disk that it does not have itself.
            handed_in = mount.type in _LOCAL and mount.device not in whole
            if mount.type in _SHARED or handed_in:
                holders.setdefault(mount.path, {})[host] = mount
            elif (
                mount.type in _LOCAL and _SCRATCH.match(mount.path) and _PLAIN.fullmatch(mount.path)
            ):
                site.nodes[host].scratch = site.nodes[host].scratch or mount.path
    storage: dict[str, dict[str, object]] = {}
    for path, mounts_at in sorted(holders.items()):
        if any(mount.type in _LOCAL for mount in mounts_at.values()) and (
            len(mounts_at) == 1
            or len({(mount.device, mount.root) for mount in mounts_at.values()}) > 1
        ):
            continue
        if not _PLAIN.fullmatch(path):
            site.drop(
                None,
                f"The mount {path[:80]}",
                "its path has a space or a sign",
                "Check it by other means.",
            )
            continue
        nodes = Selection(frozenset(mounts_at)) if len(mounts_at) < len(tables) else None
        name = unused(as_name(path.rpartition("/")[2], "shared"), storage)
        storage[name] = {"kind": "external", "path": path, "nodes": nodes}
        for group in odd_hosts.peers(site.nodes[host] for host in tables):
            for hosts, _, _ in odd_hosts.outliers(
                {node.name: int(node.name in mounts_at) for node in group}
            ):
                remedy = f"Mount it, and add the host to storage.{name}.nodes."
                odd_hosts.point_out(
                    site, hosts, f"does not mount {path}, and its peers do", remedy, remark=False
                )
    site.keys["storage"] = storage
