"""Slurm's releases, and what a change to each of its keys takes."""

from functools import cache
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


class LabRelease(NamedTuple):
    name: str
    suite: str
    pmix: bool
    libraries: list[str]
    kept: list[str]

    @property
    def folder(self) -> str:
        return f"slurm-{self.name}"


def lab_releases(base: str) -> dict[str, LabRelease]:
    rows = table("slurm")["lab"].get(base, {})
    return {name: LabRelease(name, **row) for name, row in rows.items()}


def keys(*classes: KeyClass) -> frozenset[str]:
    """In lower case."""
    return frozenset(key.lower() for name in classes for key in table("slurm")[name])


Scope = Literal["cluster", "node", "partition", "cgroup"]


class ConfKey(NamedTuple):
    """A key of slurm.conf or cgroup.conf, and the releases in which its state changed."""

    name: str
    added: str | None = None
    ignored: str | None = None
    gone: str | None = None
    instead: str | None = None

    def state(self, slurm: str) -> Literal["read", "too-new", "ignored", "gone"]:
        """In that version. Slurm does not start with a key that is too new or gone."""
        if self.added and not has_reached(slurm, self.added):
            return "too-new"
        if self.gone and has_reached(slurm, self.gone):
            return "gone"
        if self.ignored and has_reached(slurm, self.ignored):
            return "ignored"
        return "read"


def has_reached(slurm: str, release: str) -> bool:
    return version(slurm)[:2] >= version(release)


@cache
def conf_keys(scope: Scope) -> dict[str, ConfKey]:
    """Every key that some release has or had, by its name in lower case."""
    rows, instead = table("slurm_keys")[scope], table("slurm_keys")["instead"]
    found = {name.lower(): ConfKey(name) for name in rows["keys"]}
    for change in ("added", "ignored", "gone"):
        for since, names in rows.get(change, {}).items():
            for name in names:
                key = found.get(name.lower(), ConfKey(name, instead=instead.get(name)))
                found[name.lower()] = key._replace(**{change: since})
    return found


def gone_value(value: str) -> tuple[str, str] | None:
    """For a plugin that Slurm has dropped: the first release without it, and its successor."""
    row = table("slurm_keys")["gone_values"].get(value.lower())
    return (row[0], row[1]) if row else None
