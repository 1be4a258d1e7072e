"""Joins two squashfs file systems into one, and compresses nothing again.

mksquashfs can append only to the top folder, and Apptainer ignores an overlay partition wherever it
unpacks an image. So the data of both are copied as they are, and the folders that the upper one has
get new listings. The result is one plain squashfs.
"""

import itertools
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

# Options of mksquashfs. Tables that are not compressed can be extended, and without fragments the
# upper file system needs no table but those of its inodes and listings.
AS_LOWER = ("-noI", "-no-exports")
AS_UPPER = (*AS_LOWER, "-no-fragments")

_SUPERBLOCK = struct.Struct("<5I6H8Q")
# Kind, mode, owner, group, time and number.
_INODE = struct.Struct("<4H2I")
_FOLDER, _FILE, _LINK, _LARGE_FOLDER, _LARGE_FILE = 1, 2, 3, 8, 9
_FIELDS = {
    _FOLDER: struct.Struct("<2I2HI"),
    _FILE: struct.Struct("<4I"),
    _LINK: struct.Struct("<2I"),
    _LARGE_FOLDER: struct.Struct("<4I2HI"),
    _LARGE_FILE: struct.Struct("<3Q4I"),
}
# A listing is made of runs, whose entries have their inodes in one block and numbers close by.
_RUN = struct.Struct("<3I")
_ENTRY = struct.Struct("<Hh2H")
_LONGEST_RUN = 256
_NUMBERS_IN_A_RUN = 2**15
# A table is stored in blocks, each after two bytes that give its size.
_BLOCK = 8192
_STORED_BLOCK = _BLOCK + 2
_NOT_COMPRESSED = 0x8000
_NONE = 2**32 - 1
_PIECE = 2**22


class _Superblock(NamedTuple):
    magic: int
    inodes: int
    time: int
    block_size: int
    fragments: int
    compressor: int
    block_log: int
    flags: int
    ids: int
    major: int
    minor: int
    root: int
    size: int
    id_index: int
    xattr_index: int
    inode_table: int
    listing_table: int
    fragment_index: int
    export_index: int


class Entry(NamedTuple):
    kind: int
    number: int
    # Of its inode, in the table without the blocks' sizes.
    place: int

    @property
    def is_folder(self) -> bool:
        return self.kind == _FOLDER


class FileSystem:
    """One that mksquashfs wrote with AS_LOWER or AS_UPPER, at the start of an open file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.head = head = _Superblock(*_SUPERBLOCK.unpack(self.read(0, _SUPERBLOCK.size)))
        self.listings_end = head.fragment_index
        if head.fragments:
            first = self.read(head.fragment_index, head.fragment_index + 8)
            self.listings_end = int.from_bytes(first, "little")
        self.inodes = _unblocked(self.read(head.inode_table, head.listing_table))
        self.listings = _unblocked(self.read(head.listing_table, self.listings_end))
        place = _place(head.root >> 16, head.root & 0xFFFF)
        self.root = Entry(_FOLDER, _INODE.unpack_from(self.inodes, place)[-1], place)

    @property
    def padded_size(self) -> int:
        return self.head.size + -self.head.size % 4096

    def read(self, start: int, end: int) -> bytes:
        content = os.pread(self._file.fileno(), end - start, start)
        if len(content) != end - start:
            raise OSError(0, "The file has become shorter", self._file.name)
        return content

    def data(self) -> Iterator[bytes]:
        for start in range(_SUPERBLOCK.size, self.head.inode_table, _PIECE):
            yield self.read(start, min(start + _PIECE, self.head.inode_table))

    def inode(self, entry: Entry) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """What every inode has, the fields of its kind, and where those end."""
        common = _INODE.unpack_from(self.inodes, entry.place)
        fields = _FIELDS[common[0]]
        start = entry.place + _INODE.size
        return common, fields.unpack_from(self.inodes, start), start + fields.size

    def listing(self, folder: Entry) -> dict[bytes, Entry]:
        common, fields, _ = self.inode(folder)
        if common[0] == _FOLDER:
            block, _, size, offset, _ = fields
        else:
            _, size, block, _, _, offset, _ = fields
        at = _place(block, offset)
        # The size counts three bytes for `.` and `..`, which are not stored.
        end = at + size - 3
        entries = {}
        while at < end:
            last, block, first_number = _RUN.unpack_from(self.listings, at)
            at += _RUN.size
            for _ in range(last + 1):
                offset, difference, kind, last_letter = _ENTRY.unpack_from(self.listings, at)
                name = self.listings[at + _ENTRY.size : at + _ENTRY.size + last_letter + 1]
                entries[name] = Entry(kind, first_number + difference, _place(block, offset))
                at += _ENTRY.size + len(name)
        return entries


class Overlap(Exception):
    """Both file systems have this path, and it is not a folder in both."""


class Joined:
    """A folder that both have keeps the lower one's mode."""

    def __init__(self, lower: FileSystem, upper: FileSystem) -> None:
        self._lower = lower
        self._upper = upper
        self._inodes = bytearray(lower.inodes)
        self._listings = bytearray(lower.listings)
        self._count = lower.head.inodes
        self._data_shift = lower.head.inode_table - _SUPERBLOCK.size
        self._root = self._add_folder(upper.root, lower.root, parent=0)
        self._head, self._tables = self._lay_out()
        self.size = self._head.size + -self._head.size % 4096

    def pieces(self) -> Iterator[bytes]:
        yield _SUPERBLOCK.pack(*self._head)
        yield from self._lower.data()
        yield from self._upper.data()
        yield self._tables
        yield bytes(self.size - self._head.size)

    def _next_number(self) -> int:
        self._count += 1
        return self._count

    def _add_folder(self, upper: Entry, lower: Entry | None, parent: int) -> Entry:
        # The lower one's number, because the folders in it name their parent by that.
        number = lower.number if lower else self._next_number()
        entries = self._lower.listing(lower) if lower else {}
        for name, entry in self._upper.listing(upper).items():
            there = entries.get(name)
            if there and not (there.is_folder and entry.is_folder):
                raise Overlap(name)
            if entry.is_folder:
                entries[name] = self._add_folder(entry, there, number)
            else:
                entries[name] = self._add_file(entry)
        block, offset = _stored_place(len(self._listings))
        listing = b"".join(_runs(entries))
        self._listings += listing
        common = (self._lower.inode(lower) if lower else self._upper.inode(upper))[0]
        links = 2 + sum(entry.is_folder for entry in entries.values())
        fields = (links, len(listing) + 3, block, parent or self._count + 1, 0, offset, _NONE)
        return Entry(_FOLDER, number, self._add_inode(_LARGE_FOLDER, common, number, fields))

    def _add_file(self, entry: Entry) -> Entry:
        common, fields, end = self._upper.inode(entry)
        if entry.kind == _LINK:
            kind = _LINK
            rest = fields[1]
        else:
            if common[0] == _FILE:
                start, _, _, size = fields
                sparse = 0
            else:
                start, size, sparse, *_ = fields
            # The large kind, since the data may now lie beyond 4 GiB.
            kind = _LARGE_FILE
            fields = (start + self._data_shift, size, sparse, 1, _NONE, 0, _NONE)
            rest = 4 * -(-size // self._upper.head.block_size)
        number = self._next_number()
        place = self._add_inode(kind, common, number, fields)
        # A link's target, or the size of each block of a file.
        self._inodes += self._upper.inodes[end : end + rest]
        return Entry(entry.kind, number, place)

    def _add_inode(
        self, kind: int, like: tuple[int, ...], number: int, fields: tuple[int, ...]
    ) -> int:
        place = len(self._inodes)
        self._inodes += _INODE.pack(kind, *like[1:-1], number) + _FIELDS[kind].pack(*fields)
        return place

    def _lay_out(self) -> tuple[_Superblock, bytes]:
        old = self._lower.head
        inodes = _blocked(self._inodes)
        listings = _blocked(self._listings)
        inode_table = self._upper.head.inode_table + self._data_shift
        shift = inode_table + len(inodes) + len(listings) - self._lower.listings_end
        # The tables of fragments and owners are kept. Each ends in the addresses of its blocks.
        rest = bytearray(self._lower.read(self._lower.listings_end, old.size))
        for index, size in ((old.fragment_index, 16 * old.fragments), (old.id_index, 4 * old.ids)):
            addresses = struct.Struct(f"<{-(-size // _BLOCK)}Q")
            at = index - self._lower.listings_end
            addresses.pack_into(rest, at, *(a + shift for a in addresses.unpack_from(rest, at)))
        block, offset = _stored_place(self._root.place)
        head = old._replace(
            inodes=self._count,
            root=block << 16 | offset,
            size=old.size + shift,
            inode_table=inode_table,
            listing_table=inode_table + len(inodes),
            fragment_index=old.fragment_index + shift,
            id_index=old.id_index + shift,
        )
        return head, inodes + listings + rest


def _runs(entries: dict[bytes, Entry]) -> Iterator[bytes]:
    def run_of(name: bytes) -> tuple[int, int]:
        entry = entries[name]
        return _stored_place(entry.place)[0], entry.number - entry.number % _NUMBERS_IN_A_RUN

    for (block, first_number), alike in itertools.groupby(sorted(entries), run_of):
        while names := list(itertools.islice(alike, _LONGEST_RUN)):
            yield _RUN.pack(len(names) - 1, block, first_number)
            for name in names:
                kind, number, place = entries[name]
                yield _ENTRY.pack(place % _BLOCK, number - first_number, kind, len(name) - 1) + name


def _place(stored_block: int, offset: int) -> int:
    return stored_block // _STORED_BLOCK * _BLOCK + offset


def _stored_place(place: int) -> tuple[int, int]:
    return place // _BLOCK * _STORED_BLOCK, place % _BLOCK


def _unblocked(table: bytes) -> bytes:
    starts = range(0, len(table), _STORED_BLOCK)
    return b"".join(table[start + 2 : start + _STORED_BLOCK] for start in starts)


def _blocked(table: bytearray) -> bytes:
    blocks = (table[start : start + _BLOCK] for start in range(0, len(table), _BLOCK))
    return b"".join(struct.pack("<H", len(block) | _NOT_COMPRESSED) + block for block in blocks)
