"""A backup, as the admin's machine reads it."""

import contextlib
import json
import re
import tarfile
import tempfile
import time
import zlib
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from hpcdeploy.agent import archive
from hpcdeploy.agent.probe.chunks import read_state
from hpcdeploy.base.problems import BadInput, Problem, newer_format
from hpcdeploy.spec.cluster import Cluster

FORMAT = 1
_ENTRY = re.compile(r"own/history/([0-9]+)\.json")
_HISTORY = "own/history/"
# Large or many, and of no use before they are on the controller.
_UNREAD = re.compile(rf"{archive.DUMP}|scheduler/.*/.*")


@dataclass(frozen=True)
class Backup:
    time: str
    # Its queue knows the jobs that began before this moment, by the clock of the admin's machine.
    covers: float
    # The contents of its files by their names in the archive. None for those that are not read.
    members: dict[str, bytes | None]
    # The cluster file that was last applied, if its history tells.
    last_file: str | None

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
        members, last_file = _members(path)
        stored = json.loads(members[archive.MANIFEST] or b"")
        if stored["format"] > FORMAT:
            raise newer_format("The backup", stored["format"], str(path))
        if stored["cluster"] != cluster.name:
            raise ValueError(f"it is of the cluster {stored['cluster']}")
        covers = stored.get("covers") or datetime.fromisoformat(stored["time"]).timestamp()
        return Backup(stored["time"], float(covers), members, last_file)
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


def _members(path: Path) -> tuple[dict[str, bytes | None], str | None]:
    members: dict[str, bytes | None] = {}
    with tarfile.open(path, "r:gz") as opened, tempfile.TemporaryDirectory() as folder:
        for member in opened:
            if not archive.is_safe(member):
                raise ValueError(f"it has the entry {member.name!r}")
            members[member.name] = None
            if not member.isfile() or not (file := opened.extractfile(member)):
                continue
            if member.name.startswith(_HISTORY):
                copy = Path(folder, member.name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read())
            elif not _UNREAD.fullmatch(member.name):
                members[member.name] = file.read()
        # gzip's checksum comes at the very end.
        while opened.fileobj and opened.fileobj.read(2**20):
            pass
        return members, _last_file(Path(folder, _HISTORY))


def _last_file(history: Path) -> str | None:
    """A damaged history is no reason to refuse the queue."""
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError, KeyError):
        return str(json.loads(read_state(max(history.glob("*.state.gz"))))["file"])
    return None
