"""What an importer found, host by host, before it is folded into a cluster file."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpcdeploy import catalog
from hpcdeploy.base import hostlist
from hpcdeploy.base.problems import Problem
from hpcdeploy.spec.models.base import Role
from hpcdeploy.spec.text import Place
from hpcdeploy.spec.values import NAME, IPAddress, IPNetwork

NOT_CARRIED = "not-carried"
RESERVED_HOSTS = ("all", "default", "ungrouped")


class Layout(NamedTuple):
    sockets: int
    cores: int
    threads: int

    @property
    def total(self) -> int:
        return self.sockets * self.cores * self.threads


class Gpus(NamedTuple):
    model: str
    number: int
    type: str | None = None
    # The MIG instances of each.
    mig: tuple[str, ...] = ()


@dataclass
class Node:
    name: str
    roles: set[Role] = field(default_factory=set)
    os: str | None = None
    arch: str | None = None
    cpus: int | Layout | None = None
    memory: int | None = None
    gpus: tuple[Gpus, ...] = ()
    scratch: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    # Settings with a value for each host, which become one list for the group.
    own_settings: dict[str, str] = field(default_factory=dict)
    # The name or address that ssh connects to, and the other keys of `ssh`.
    target: str | None = None
    ssh: dict[str, str | int] = field(default_factory=dict)
    addresses: dict[str, IPAddress] = field(default_factory=dict)
    # The set that its node group is named after.
    family: str | None = None
    # Comments for its group. A host that has some shares a group only with hosts that have the
    # same.
    remarks: list[str] = field(default_factory=list)

    @property
    def cpu_count(self) -> int | None:
        return self.cpus.total if isinstance(self.cpus, Layout) else self.cpus

    @property
    def gpu_count(self) -> int:
        return sum(gpus.number for gpus in self.gpus)


@dataclass
class Network:
    subnet: IPNetwork
    # The other keys of `networks.NAME`.
    keys: dict[str, Any] = field(default_factory=dict)
    guessed: bool = False


@dataclass
class Selection:
    """Hosts, and perhaps the names of sets that hold some of them."""

    hosts: frozenset[str]
    sets: tuple[str, ...] = ()


class SlurmSource(NamedTuple):
    """The slurm.conf that was read."""

    place: Place
    # By their keys in lower case.
    values: dict[str, str]


@dataclass
class Site:
    name: str
    # The first lines of the file.
    comments: list[str]
    nodes: dict[str, Node] = field(default_factory=dict)
    networks: dict[str, Network] = field(default_factory=dict)
    sets: dict[str, Selection] = field(default_factory=dict)
    # Further top-level keys as the file has them, but with a Selection for each selector.
    keys: dict[str, Any] = field(default_factory=dict)
    # The text of each file for `scheduler.files`.
    files: dict[str, str] = field(default_factory=dict)
    # The nodes of each block of topology.conf.
    blocks: list[list[str]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # What a warning is about: the part of its message in which it differs from its like.
    subjects: dict[Problem, str] = field(default_factory=dict)
    # What the source did not say, and the file does. Each is a sentence.
    guesses: list[str] = field(default_factory=list)
    slurm_source: SlurmSource | None = field(default=None, repr=False)

    def warn(
        self, place: Place | None, code: str, message: str, remedy: str, about: str = ""
    ) -> None:
        self.problems.append(problem := Problem(code, message, remedy, "warning", *(place or ())))
        if about:
            self.subjects[problem] = about

    def drop(self, place: Place | None, what: str, why: str, remedy: str, about: str = "") -> None:
        message = f"{what} is not carried over: {why}."
        self.warn(place, NOT_CARRIED, message, remedy, about or what)


def is_host(name: str) -> bool:
    return hostlist.is_name(name) and name.lower() not in RESERVED_HOSTS


def as_name(text: str, otherwise: str) -> str:
    """The nearest text that can name a cluster, a group or a set."""
    found = re.search(NAME, re.sub(r"[^A-Za-z0-9_.-]+", "-", text))
    return found[0] if found else otherwise


def stem(host: str) -> str:
    """What gpu01.example.org has in common with gpu02."""
    return host.partition(".")[0].rstrip("0123456789-_")


def unused(name: str, *taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate == "all" or any(candidate in names for names in taken):
        number += 1
        candidate = f"{name[:32]}-{number}"
    return candidate


def system_name(os_id: str, version: str) -> str | None:
    return next(
        (system.name for system in catalog.systems().values() if system.is_release(os_id, version)),
        None,
    )


def size_text(size: int) -> str:
    unit, scale = next(
        (u, s)
        for u, s in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20))
        if not size % s or u == "MiB"
    )
    return f"{size // scale}{unit}"
