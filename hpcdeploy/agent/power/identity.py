"""Tells whether a BMC is a given host's. Both give the machine's UUID and its serial number."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# A container sees the firmware of the machine under it, and has this in its place.
_OF_A_CONTAINER = "/run/host/container-uuid"
_FIRMWARE = "/sys/class/dmi/id"
# What makers leave in a field that they do not fill.
_BLANK_UUID = re.compile(r"0*|f*|03000200040005000006000700080009")
_BLANK_SERIAL = re.compile(r"(?i)\D*|(.)\1*|0?12345.*")


@dataclass(frozen=True)
class Identity:
    """A field is empty where it is not known."""

    uuid: str = ""
    serial: str = ""

    def __bool__(self) -> bool:
        return bool(self.uuid or self.serial)


def identity_of(uuid: str, serial: str) -> Identity:
    digits = re.sub(r"[\s-]", "", uuid.lower())
    is_uuid = re.fullmatch(r"[0-9a-f]{32}", digits) and not _BLANK_UUID.fullmatch(digits)
    serial = serial.strip()
    return Identity(digits if is_uuid else "", "" if _BLANK_SERIAL.fullmatch(serial) else serial)


def own() -> Identity:
    if in_a_container := _read(_OF_A_CONTAINER):
        return identity_of(in_a_container, "")
    return identity_of(_read(f"{_FIRMWARE}/product_uuid"), _read(f"{_FIRMWARE}/product_serial"))


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _in_any_order(uuid: str) -> str:
    """The same for RFC 4122's order of bytes, SMBIOS's and IPMI's. BMCs use all three."""
    given = bytes.fromhex(uuid)
    forms = {given, given[::-1]}
    for _ in range(2):
        forms |= {one[3::-1] + one[5:3:-1] + one[7:5:-1] + one[8:] for one in forms}
        forms |= {one[::-1] for one in forms}
    return min(forms).hex()


class Owners:
    """Finds the host of a BMC. A value that two hosts share, as in one chassis, names neither."""

    def __init__(self, hosts: Mapping[str, Identity]) -> None:
        self._hosts: dict[str, str | None] = {}
        for name, identity in hosts.items():
            for key in _keys(identity):
                self._hosts[key] = None if key in self._hosts else name

    def of(self, bmc: Identity) -> str | None:
        return next(filter(None, map(self._hosts.get, _keys(bmc))), None)


def _keys(identity: Identity) -> list[str]:
    """The surer one first."""
    keys = [f"uuid {_in_any_order(identity.uuid)}"] if identity.uuid else []
    return [*keys, f"serial {identity.serial}"] if identity.serial else keys
