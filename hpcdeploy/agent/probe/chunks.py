"""Stores the history's states so that what they share is kept once.

A state is cut where its content says, so an edit changes only the chunks that it touches. Each
chunk is a file named after its content, and the state's own file lists them.
"""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

FORMAT = 2
# A chunk may end after a line of a file, a script or a list.
_LINE = re.compile(rb"\\n|}, ")
_SMALLEST_BYTES = 4096
_USUAL_BYTES = 16384


def write_file(path: Path, content: bytes) -> None:
    """Only root can read it, and it is there whole or not at all."""
    os.umask(0o022)
    # Only the innermost folder is private.
    os.makedirs(path.parent, 0o700, exist_ok=True)
    os.umask(0o077)
    with open(f"{path}.new", "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.new", path)


def _cut(text: bytes) -> Iterator[bytes]:
    start = line = 0
    for found in _LINE.finditer(text):
        end = found.end()
        # A long line is likelier to end one, so chunks are of like size whatever their lines.
        ends_here = zlib.crc32(text[line:end]) % _USUAL_BYTES < end - line
        if ends_here and end - start >= _SMALLEST_BYTES:
            yield text[start:end]
            start = end
        line = end
    yield text[start:]


def _name(chunk: bytes) -> str:
    return hashlib.sha256(chunk).hexdigest()[:24]


def _chunk(folder: Path, name: str) -> bytes:
    chunk = gzip.decompress((folder / "chunks" / f"{name}.gz").read_bytes())
    if _name(chunk) != name:
        raise ValueError(f"its chunk {name} is damaged")
    return chunk


def write_state(path: Path, packed: bytes) -> None:
    os.umask(0o022)
    os.makedirs(path.parent, 0o700, exist_ok=True)
    names = []
    for chunk in _cut(gzip.decompress(packed)):
        names.append(_name(chunk))
        with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
            _chunk(path.parent, names[-1])
            continue
        write_file(path.parent / "chunks" / f"{names[-1]}.gz", gzip.compress(chunk))
    write_file(path, gzip.compress(json.dumps({"format": FORMAT, "chunks": names}).encode()))


def read_state(path: Path) -> bytes:
    """Its JSON. Earlier releases stored each state whole."""
    text = gzip.decompress(path.read_bytes())
    stored = json.loads(text)
    if stored["format"] != FORMAT or "chunks" not in stored:
        return text
    return b"".join(_chunk(path.parent, name) for name in stored["chunks"])
