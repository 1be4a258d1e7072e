"""Packs what only the controller has into a stream, and unpacks it again."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path, PurePosixPath

from hpcdeploy.agent.probe.question import MARKER

MANIFEST = "manifest.json"
# Of hpcdeploy's folder. The rest describes the host, which a reinstall makes another.
KEPT = ("id", "secrets", "history", "node-events.jsonl")
DUMP = "accounting.sql"
# The scheduler writes a new job to its state within this time.
_SAVE_SECONDS = 6


def _add(archive: tarfile.TarFile, path: Path, name: str) -> None:
    # The scheduler replaces and deletes its files meanwhile. One that is open stays whole.
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir():
            archive.add(path.resolve(), name, recursive=False)
            for child in sorted(path.iterdir()):
                _add(archive, child, f"{name}/{child.name}")
        elif path.is_file():
            with open(path, "rb") as file:
                archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)


def send(manifest: str, own: str, scheduler: str, dump: str) -> None:
    """`scheduler` is its state's folder, and `dump` a script that prints its database."""
    ready = time.monotonic() + _SAVE_SECONDS
    if not Path(own).is_dir():
        sys.exit("hpcdeploy has not deployed this host")
    with tempfile.TemporaryFile(dir=own) as database:
        if dump and subprocess.run(["/bin/sh", "-ec", dump], stdout=database).returncode:
            sys.exit(1)
        if scheduler:
            time.sleep(max(ready - time.monotonic(), 0))
        print(f"\n{MARKER}", flush=True)
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|gz") as archive:
            first = tarfile.TarInfo(MANIFEST)
            first.size = len(manifest.encode())
            archive.addfile(first, io.BytesIO(manifest.encode()))
            for name in KEPT:
                _add(archive, Path(own, name), f"own/{name}")
            if scheduler:
                _add(archive, Path(scheduler), "scheduler")
            if dump:
                database.seek(0)
                archive.addfile(archive.gettarinfo(arcname=DUMP, fileobj=database), database)


def is_safe(member: tarfile.TarInfo) -> bool:
    path = PurePosixPath(member.name)
    is_plain = member.isfile() or member.isdir() or member.islnk()
    inside = all(
        not name.startswith("/") and ".." not in PurePosixPath(name).parts
        for name in (str(path), member.linkname)
    )
    return is_plain and inside


def receive(own: str, scheduler: str, stop: str, aside: str) -> None:
    """Nothing is replaced until all has arrived. What was there goes into the folder `aside`."""
    Path(own).parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    Path(own).mkdir(mode=0o755, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=own) as staging:
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz") as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(staging, filter(is_safe, archive), numeric_owner=True)
        subprocess.run(["/bin/sh", "-ec", stop], check=True, stdout=sys.stderr)
        Path(aside).mkdir(mode=0o700)
        # The scheduler first: a controller that has its id back is not refused as reinstalled.
        places = {"scheduler": scheduler, DUMP: f"{own}/{DUMP}"}
        places.update({f"own/{name}": f"{own}/{name}" for name in reversed(KEPT)})
        for name, place in places.items():
            if place and Path(staging, name).exists():
                _replace(Path(staging, name), Path(place), Path(aside, PurePosixPath(name).name))
    with contextlib.suppress(OSError):
        os.rmdir(aside)


def _replace(new: Path, place: Path, aside: Path) -> None:
    """A folder stays where it is, since it may be a mount."""
    if new.is_dir() and place.is_dir():
        aside.mkdir()
        for old in place.iterdir():
            shutil.move(str(old), aside)
    elif place.exists():
        place.rename(aside)
    place.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-aT", str(new), str(place)], check=True)
