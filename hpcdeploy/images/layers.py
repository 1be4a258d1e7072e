"""The cache of layers. A layer is a base with the locked packages, compressed and tested once.

Its file is a squashfs with a note after it, and is named KEY-SHA256. The key is a hash of all that
the layer is made from. Only a file that still has its sha256 is used. The project's installed
files are kept in the same way, as a squashfs of their own.
"""

import contextlib
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hpcdeploy.envs import cache
from hpcdeploy.images.sbom import Inventory
from hpcdeploy.images.squashfs import FileSystem

MOST_BYTES = 20 * 10**9
UNUSED_SECONDS = 30 * 86400


@dataclass(frozen=True)
class Layer:
    path: Path
    # Open, so that a build can finish with a layer that another has pushed out of the cache.
    file: BinaryIO
    contents: FileSystem
    glibc: str
    inventory: Inventory


def folder() -> Path:
    return cache.folder() / "layers"


def key(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def has(key: str) -> bool:
    return any(folder().glob(f"{key}-*"))


def find(key: str) -> Path | None:
    for path in folder().glob(f"{key}-*"):
        with contextlib.suppress(OSError):
            if path.name == f"{key}-{cache.sha256(path)}":
                os.utime(path)
                return path
            path.unlink()
    return None


@contextlib.contextmanager
def new_file() -> Iterator[Path]:
    """It is deleted unless it is kept."""
    folder().mkdir(parents=True, exist_ok=True)
    path = folder() / f".{uuid.uuid4().hex}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def read(path: Path) -> Layer:
    file = path.open("rb")
    contents = FileSystem(file)
    file.seek(contents.padded_size)
    glibc, inventory = json.load(file)
    return Layer(path, file, contents, glibc, Inventory(*inventory))


def add_note(packed: Path, glibc: str, inventory: Inventory) -> None:
    with packed.open("ab") as file:
        file.write(json.dumps([glibc, inventory]).encode())


def keep(packed: Path, key: str, *in_use: Path) -> Path:
    """Takes a new file, and makes room for it."""
    kept = packed.rename(folder() / f"{key}-{cache.sha256(packed)}")
    others = []
    for path in set(folder().iterdir()) - {kept, *in_use}:
        with contextlib.suppress(FileNotFoundError):
            others.append((path.stat(), path))
    total = sum(path.stat().st_size for path in (kept, *in_use))
    for stat, path in sorted(others, key=lambda other: -other[0].st_mtime):
        total += stat.st_size
        if total > MOST_BYTES or stat.st_mtime < time.time() - UNUSED_SECONDS:
            path.unlink(missing_ok=True)
    return kept
