"""Reads a host's ownership records."""

from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from hpcdeploy.remote.ask import Unknown
from hpcdeploy.state.ownership import FORMAT
from hpcdeploy.state.resources import ResourceId


class DamagedRecord(Unknown):
    remedy = (
        "Delete it and apply again, with `--adopt` where that is asked for. "
        "Check by hand that what the file no longer declares is gone from the host."
    )


class _Stored(BaseModel):
    format: int
    component: str = ""
    resources: list[str] = []
    undo: dict[str, str] = {}


@dataclass(frozen=True)
class OwnershipRecord:
    path: str
    component: str
    resources: list[ResourceId]
    # The script that takes a command back, by its id.
    undo: dict[str, str]


def read_records(texts: dict[str, str]) -> list[OwnershipRecord]:
    records = []
    for path, text in sorted(texts.items()):
        try:
            stored = _Stored.model_validate_json(text)
        except ValidationError:
            raise DamagedRecord(f"{path} is damaged") from None
        if stored.format > FORMAT:
            raise Unknown(f"{path} was written by a newer hpcdeploy")
        resources = list(map(ResourceId, stored.resources))
        records.append(OwnershipRecord(path, stored.component, resources, stored.undo))
    return records
