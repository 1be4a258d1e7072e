"""Slurm loads a plugin only if it was compiled for the same release."""

from __future__ import annotations

import struct

_DYNAMIC_SYMBOLS = 11


def built_for(data: bytes) -> str:
    """The release of Slurm that a plugin was compiled for, from its symbol `plugin_version`.

    `data` is the plugin, or an archive in which it is the first 64-bit ELF file.
    """
    elf = data[max(data.find(b"\x7fELF\x02\x01"), 0) :]
    try:
        (table,) = struct.unpack_from("<Q", elf, 0x28)
        (count,) = struct.unpack_from("<H", elf, 0x3C)
        sections = [struct.unpack_from("<4xI8xQQQI", elf, table + 64 * n) for n in range(count)]
        _, _, start, size, link = next(s for s in sections if s[0] == _DYNAMIC_SYMBOLS)
        names = sections[link][2]
        for name, section, address in struct.iter_unpack("<I2xHQ8x", elf[start : start + size]):
            if elf.startswith(b"plugin_version\0", names + name):
                _, base, offset, _, _ = sections[section]
                _, month, year = struct.unpack_from("3B", elf, offset + address - base)
                return f"{year}.{month:02}"
    except (struct.error, StopIteration, IndexError):
        pass
    return ""
