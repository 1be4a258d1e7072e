"""Slurm's releases, and what a change to each of its keys takes."""

from typing import Literal, NamedTuple

from hpcdeploy.catalog import table, version

KeyClass = Literal["empty_queue", "drain", "restart", "restart_before_23_11", "harmless_on_nodes"]


class Release(NamedTuple):
    name: str
    protocol: int
    oldest_protocol: int

    def accepts(self, other: "Release") -> bool:
        return self.oldest_protocol <= other.protocol <= self.protocol


def releases() -> list[Release]:
    return [Release(name, *row) for name, row in table("slurm")["releases"].items()]


def release(text: str) -> Release | None:
    return next((found for found in releases() if version(found.name) == version(text)[:2]), None)


def keys(*classes: KeyClass) -> frozenset[str]:
    """In lower case."""
    return frozenset(key.lower() for name in classes for key in table("slurm")[name])
