"""What a plan knows of one host."""

from dataclasses import dataclass

from hpcdeploy.deploy.records import OwnershipRecord, read_records
from hpcdeploy.remote.ask import Answers
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state import ownership
from hpcdeploy.state.resources import (
    Resource,
    ResourceId,
)


@dataclass(frozen=True, eq=False)
class Records:
    each: list[OwnershipRecord]
    owned: frozenset[ResourceId]


def records_in(*texts: tuple[str, str]) -> Records:
    records = read_records(dict(texts))
    return Records(records, frozenset(id for record in records for id in record.resources))


def declared_in(*parts: tuple[Resource, ...]) -> frozenset[ResourceId]:
    return frozenset(id for own in parts for resource in own for id in ownership.ids(resource))


@dataclass(frozen=True)
class HostState:
    host: Host
    answers: Answers
    records: Records
    # What its records list, and what its parts have.
    owned: frozenset[ResourceId]
    declared: frozenset[ResourceId]
    # The storage that it has yet to mount. What lies at its path now says nothing of it.
    unmounted: set[str]
