"""What a host is told to do, and what it has written down of how far it got."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

# In their order. A host skips those that it has nothing for.
PHASES = ("fetch", "dump", "stop", "install", "convert", "start", "done")
PUT_BACK = "put-back"
UNDONE = "undone"


@dataclass(frozen=True)
class Daemon:
    unit: str
    # Scripts. The first succeeds once the daemon answers.
    ready: str
    before: str = ""
    after: str = ""
    # How long it may take to answer, from when the script `busy` last succeeded.
    seconds: int = 90
    busy: str = "false"
    # Whether it is stopped before the packages change, and kept from starting until its turn.
    waits: bool = True


@dataclass(frozen=True)
class Database:
    # A script that prints it.
    dump: str
    # The file for that, and the one that names the release which the database is of.
    dump_file: str
    release_file: str
    daemon: Daemon


@dataclass(frozen=True)
class Order:
    release: str
    installer: str
    # The package of Slurm's commands. The others are found through it.
    client: str
    # For the record of progress, the packages and the copy of the state.
    folder: str
    # In the order in which they start.
    daemons: tuple[Daemon, ...] = ()
    # The packages of plugins that are compiled for one release.
    plugins: tuple[str, ...] = ()
    needs_pmix: bool = False
    # On the first controller alone.
    state: str = ""
    database: Database | None = None
    # A backup controller cannot go back by itself: the first one has the new release by then.
    is_standby: bool = False


@dataclass
class Progress:
    old: str
    new: str
    # The one that has begun.
    phase: str = PHASES[0]
    # While it is put back: the phase that it had come to.
    reached: str = ""
    error: str = ""
    # Slurm's packages before the upgrade with their versions, and those that the admin had held.
    had: dict[str, str] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)
    # Of the jobs and nodes in the saved state, once the old controller has stopped.
    state_digest: str = ""
    # When the host last got a new release, and from which. Jobs that began earlier still run that.
    upgraded_at: float = 0
    upgraded_from: str = ""

    @property
    def is_over(self) -> bool:
        return self.phase in (PHASES[-1], UNDONE)

    def save(self, folder: str) -> None:
        path = progress_file(folder)
        with open(f"{path}.new", "w") as file:
            json.dump(asdict(self), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.new", path)


def progress_file(folder: str) -> str:
    return f"{folder}/progress.json"


def read_progress(folder: str) -> Progress | None:
    path = Path(progress_file(folder))
    return Progress(**json.loads(path.read_text())) if path.exists() else None
