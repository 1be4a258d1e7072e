"""Makes the front of a SIF file, which its file system follows; and finds the file system of one.

Apptainer's own writer stamps the time and a random id into it, and copies the file system once
more.
"""

import hashlib
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# Every time in an image. Tools take a time before 1980 for a fault.
TIME = 1_700_000_000
DEFINITION, _PARTITION, JSON, SBOM = 0x4001, 0x4004, 0x4006, 0x4009
CYCLONEDX_JSON = struct.pack("<i", 1)

_HEADER = struct.Struct("<32s10s3s3s16s8q")
_DESCRIPTOR = struct.Struct("<i?3I7q128s384s")
# The free descriptors are for signatures.
_DESCRIPTORS_AT, _DESCRIPTORS = 4096, 48
_DATA_AT = _DESCRIPTORS_AT + _DESCRIPTORS * _DESCRIPTOR.size
_FIRST_GROUP = 0xF0000001
_ARCHITECTURES = {"x86_64": b"02", "aarch64": b"04"}
_SQUASHFS, _PRIMARY_SYSTEM = 1, 2


class SifObject(NamedTuple):
    kind: int
    name: str
    content: bytes
    extra: bytes = b""


def file_system_offset(parts: Sequence[SifObject]) -> int:
    return -(-(_DATA_AT + sum(len(part.content) for part in parts)) // 4096) * 4096


def find_file_system(path: Path) -> int | None:
    """Its offset, if the file is a SIF whose only partition is a squashfs."""
    with path.open("rb") as stream:
        header = _HEADER.unpack(stream.read(_HEADER.size).ljust(_HEADER.size))
        magic, count, start = header[1], header[8], header[9]
        if (
            not magic.startswith(b"SIF_MAGIC")
            or not 0 <= start + count * _DESCRIPTOR.size <= path.stat().st_size
        ):
            return None
        stream.seek(start)
        rows = _DESCRIPTOR.iter_unpack(stream.read(count * _DESCRIPTOR.size))
    partitions = [(row[5], row[-1]) for row in rows if row[:2] == (_PARTITION, True)]
    if len(partitions) != 1 or not partitions[0][1].startswith(
        struct.pack("<2i", _SQUASHFS, _PRIMARY_SYSTEM)
    ):
        return None
    return int(partitions[0][0])


def front(parts: Sequence[SifObject], file_system_size: int, arch: str) -> bytes:
    start = file_system_offset(parts)
    end = start + file_system_size
    code = _ARCHITECTURES[arch]
    rows, offset = [], _DATA_AT
    for part in parts:
        rows.append((part.kind, offset, len(part.content), 0, part.name, part.extra))
        offset += len(part.content)
    kind_of_partition = struct.pack("<2i3s", _SQUASHFS, _PRIMARY_SYSTEM, code)
    rows.append((_PARTITION, start, end - start, start - offset, "", kind_of_partition))
    descriptors = b"".join(
        _DESCRIPTOR.pack(
            kind,
            True,
            id,
            _FIRST_GROUP,
            0,
            at,
            size,
            size + gap,
            TIME,
            TIME,
            0,
            0,
            name.encode(),
            extra,
        )
        for id, (kind, at, size, gap, name, extra) in enumerate(rows, 1)
    )
    data = b"".join(part.content for part in parts)
    uuid = hashlib.sha256(data).digest()[:16]
    table = (_DESCRIPTORS - len(rows), _DESCRIPTORS, _DESCRIPTORS_AT, _DATA_AT - _DESCRIPTORS_AT)
    launch = b"#!/usr/bin/env run-singularity\n"
    header = _HEADER.pack(
        launch, b"SIF_MAGIC", b"01", code, uuid, TIME, TIME, *table, _DATA_AT, end - _DATA_AT
    )
    described = (header.ljust(_DESCRIPTORS_AT, b"\0") + descriptors).ljust(_DATA_AT, b"\0")
    return (described + data).ljust(start, b"\0")
