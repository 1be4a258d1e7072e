"""Reads `lspci -vvv`."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class PciDevice:
    domain: int
    bus: int
    address: str
    title: str
    # For a bridge, the buses that lie behind it.
    behind: range
    # The ACS controls that are on.
    acs: frozenset[str]

    @property
    def is_gpu(self) -> bool:
        # NVSwitches are NVIDIA's too, and are bridges.
        return bool(re.match("(3D|VGA compatible) controller: NVIDIA", self.title))

    def leads_to(self, other: "PciDevice") -> bool:
        return self.domain == other.domain and other.bus in self.behind


def read_devices(text: str) -> list[PciDevice]:
    devices = []
    for match in re.finditer(
        r"(?m)^((?:([0-9a-f]{4,}):)?([0-9a-f]{2}):[0-9a-f]{2}\.\d) (.*)((?:\n[ \t].*)*)", text
    ):
        buses = re.search(r"secondary=(\w+), subordinate=(\w+)", match[5])
        behind = range(int(buses[1], 16), int(buses[2], 16) + 1) if buses else range(0)
        acs = re.findall(r"(\w+)\+", "".join(re.findall("ACSCtl:(.*)", match[5])))
        devices.append(
            PciDevice(
                int(match[2] or "0", 16),
                int(match[3], 16),
                match[1],
                match[4],
                behind,
                frozenset(acs),
            )
        )
    return devices
