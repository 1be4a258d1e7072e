"""Packs what only the controller has into a stream, and unpacks it again."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from hpcdeploy.agent.probe.question import MARKER

MANIFEST = "manifest.json"
# Of hpcdeploy's folder. The rest describes the host, which a reinstall makes another.
KEPT = ("id", "secrets", "history", "commands", "node-events.jsonl", "nodes.json")
DUMP = "accounting.sql"
# Other files of the controller lie below this, each by its full path.
FILES = "files"
STALL_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 10_000
# The queue in a backup has each job that began up to this long after the backup did.
COVERED_SECONDS = 4
# The scheduler writes a new job to its state within this time.
_SAVE_SECONDS = 6


def _add(archive: tarfile.TarFile, path: Path, name: str) -> None:
    signal.alarm(STALL_SECONDS)
    # The scheduler replaces and deletes its files meanwhile. One that is open stays whole.
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir():
            archive.add(path.resolve(), name, recursive=False)
            for child in sorted(path.iterdir()):
                _add(archive, child, f"{name}/{child.name}")
        elif path.is_file():
            with open(path, "rb") as file:
                _add_open(archive, file, name)


def _add_open(archive: tarfile.TarFile, file: IO[bytes], name: str) -> None:
    member = archive.gettarinfo(arcname=name, fileobj=file)
    signal.alarm(STALL_SECONDS + member.size // _SLOWEST_BYTES_A_SECOND)
    archive.addfile(member, file)


def dump_into(file: IO[bytes], script: str, stall_seconds: float = STALL_SECONDS) -> None:
    """However long it takes, while the dump grows."""
    dumping = subprocess.Popen(["/bin/sh", "-ec", script], stdout=file, start_new_session=True)
    size = 0
    while True:
        try:
            if dumping.wait(stall_seconds):
                sys.exit(1)
            return
        except subprocess.TimeoutExpired:
            before, size = size, os.fstat(file.fileno()).st_size
            if size == before:
                os.killpg(dumping.pid, signal.SIGKILL)
                dumping.wait()
                sys.exit(f"its database has not answered for {stall_seconds:.0f} s")


def send(manifest: str, own: str, scheduler: str, dump: str, *files: str) -> None:
    """`scheduler` is its state's folder, and `dump` a script that prints its database."""
    ready = time.monotonic() + COVERED_SECONDS + _SAVE_SECONDS
    if not Path(own).is_dir():
        sys.exit("hpcdeploy has not deployed this host")
    with tempfile.TemporaryFile(dir=own) as database:
        if dump:
            dump_into(database, dump)
        if scheduler:
            time.sleep(max(ready - time.monotonic(), 0))
        signal.signal(signal.SIGALRM, lambda *_: sys.exit("reading one of its files hangs"))
        print(f"\n{MARKER}", flush=True)
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|gz") as archive:
            first = tarfile.TarInfo(MANIFEST)
            first.size = len(manifest.encode())
            archive.addfile(first, io.BytesIO(manifest.encode()))
            for name in KEPT:
                _add(archive, Path(own, name), f"own/{name}")
            for path in files:
                _add(archive, Path(path), f"{FILES}{path}")
            if scheduler:
                _add(archive, Path(scheduler), "scheduler")
            if dump:
                database.seek(0)
                _add_open(archive, database, DUMP)


def is_safe(member: tarfile.TarInfo) -> bool:
    path = PurePosixPath(member.name)
    is_plain = member.isfile() or member.isdir() or member.islnk()
    inside = all(
        not name.startswith("/") and ".." not in PurePosixPath(name).parts
        for name in (str(path), member.linkname)
    )
    return is_plain and inside


class Orders(NamedTuple):
    """What to take from an archive. Of `own` and `files`, that is what the controller lacks."""

    own: str
    # The folder for whatever is replaced.
    aside: str
    files: list[str]
    # Texts in base64, by their path. They are written first.
    written: dict[str, str]
    # The scheduler's folder, if its state is replaced, and the files there that stay if they exist.
    scheduler: str
    staying: list[str]
    database: bool
    # Runs before the scheduler's state or database is replaced.
    stop: str
    # An empty file of this name comes with the scheduler's state.
    marker: str


def receive(orders: str) -> None:
    unpack(sys.stdin.buffer, Orders(**json.loads(orders)))


def unpack(stream: IO[bytes], orders: Orders) -> None:
    """Nothing is replaced until all has arrived."""
    own, aside = Path(orders.own), Path(orders.aside)
    os.umask(0o022)
    own.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=own) as folder:
        staging = Path(folder)
        with tarfile.open(fileobj=stream, mode="r|gz") as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(staging, filter(is_safe, archive), numeric_owner=True)
        for path, content in orders.written.items():
            _write(Path(path), base64.b64decode(content), own)
        subprocess.run(["/bin/sh", "-ec", orders.stop], check=True, stdout=sys.stderr)
        # The scheduler first: a controller that has its id back is not refused as reinstalled.
        if orders.scheduler:
            _replace_state(staging / "scheduler", Path(orders.scheduler), aside, orders)
        if orders.database:
            os.replace(staging / DUMP, own / DUMP)
        for path in orders.files:
            _fill_in(Path(f"{staging}/{FILES}{path}"), Path(path))
        for name in reversed(KEPT):
            _fill_in(staging / "own" / name, own / name)


def _write(path: Path, content: bytes, own: Path) -> None:
    is_private = own in path.parents
    path.parent.mkdir(0o700 if is_private else 0o755, parents=True, exist_ok=True)
    path.touch(0o600 if is_private else 0o644)
    path.write_bytes(content)


def _copy(new: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-aT", str(new), str(place)], check=True)


def _fill_in(new: Path, place: Path) -> None:
    """What the controller has is at least as new as the backup."""
    if new.is_dir() and place.is_dir():
        for child in new.iterdir():
            _fill_in(child, place / child.name)
    elif new.exists() and not _has_content(place):
        _copy(new, place)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _replace_state(new: Path, place: Path, aside: Path, orders: Orders) -> None:
    """The folder stays where it is, since it may be a mount."""
    for old in list(place.iterdir()) if place.is_dir() else ():
        if old.name in orders.staying and _has_content(old):
            (new / old.name).unlink(missing_ok=True)
        else:
            aside.mkdir(mode=0o700, exist_ok=True)
            shutil.move(str(old), aside)
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    (place / orders.marker).touch()
    _copy(new, place)
