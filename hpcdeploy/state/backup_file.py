"""A backup, as the admin's machine reads it."""

import json
import re
import tarfile
import time
import zlib
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from hpcdeploy.agent import archive
from hpcdeploy.base.problems import BadInput, Problem, newer_format
from hpcdeploy.spec.cluster import Cluster

FORMAT = 1
_ENTRY = re.compile(r"own/history/([0-9]+)\.json")
_STATE = re.compile(r"own/history/[0-9]+\.state\.gz")
# Large or many, and of no use before they are on the controller.
_UNREAD = re.compile(rf"{archive.DUMP}|own/history/.*|scheduler/.*/.*")


@dataclass(frozen=True)
class Backup:
    time: str
    # Its queue knows the jobs that began before this moment, by the clock of the admin's machine.
    covers: float
    # The contents of its files by their names in the archive. None for those that are not read.
    members: dict[str, bytes | None]
    # The last desired state of its history, packed.
    last_state: bytes | None

    def text(self, name: str) -> str:
        return (self.members.get(name) or b"").decode(errors="replace")

    def has_file(self, path: str) -> bool:
        return f"{archive.FILES}{path}" in self.members

    @property
    def cluster_id(self) -> str:
        return self.text("own/id").strip()

    @property
    def last_entry(self) -> int:
        found = filter(None, map(_ENTRY.fullmatch, self.members))
        return max((int(entry[1]) for entry in found), default=0)


def manifest(cluster: Cluster) -> str:
    now = time.time()
    made = time.strftime("%FT%TZ", time.gmtime(now))
    covers = now + archive.COVERED_SECONDS
    return json.dumps({"format": FORMAT, "cluster": cluster.name, "time": made, "covers": covers})


def read(path: Path, cluster: Cluster) -> Backup:
    """Raises BadInput unless the whole archive is sound, and of this cluster."""
    try:
        members, last_state = _members(path)
        stored = json.loads(members[archive.MANIFEST] or b"")
        if stored["format"] > FORMAT:
            raise newer_format("The backup", stored["format"], str(path))
        if stored["cluster"] != cluster.name:
            raise ValueError(f"it is of the cluster {stored['cluster']}")
        covers = stored.get("covers") or datetime.fromisoformat(stored["time"]).timestamp()
        return Backup(stored["time"], float(covers), members, last_state)
    except (
        OSError,
        EOFError,
        zlib.error,
        tarfile.TarError,
        ValueError,
        KeyError,
        TypeError,
    ) as error:
        message = f"It is not a whole backup of {cluster.name}: {error}."
        remedy = "Give a file that `hpcdeploy backup` wrote."
        raise BadInput(Problem("bad-backup", message, remedy, file=str(path))) from None


def _members(path: Path) -> tuple[dict[str, bytes | None], bytes | None]:
    members: dict[str, bytes | None] = {}
    last_state = None
    with tarfile.open(path, "r:gz") as opened:
        for member in opened:
            if not archive.is_safe(member):
                raise ValueError(f"it has the entry {member.name!r}")
            members[member.name] = None
            if file := member.isfile() and opened.extractfile(member):
                if _STATE.fullmatch(member.name):
                    last_state = file.read()
                elif not _UNREAD.fullmatch(member.name):
                    members[member.name] = file.read()
        # gzip's checksum comes at the very end.
        while opened.fileobj and opened.fileobj.read(2**20):
            pass
    return members, last_state
