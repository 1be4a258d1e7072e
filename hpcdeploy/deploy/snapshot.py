"""A desired state as it is stored.

It is whole, so going back to it needs no file, lock or channel of that time.
"""

import base64
import dataclasses
import gzip
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter

from hpcdeploy.spec.models.base import Section
from hpcdeploy.state.parts import Part, Resources, Stage
from hpcdeploy.state.resources import Home, JobKey, Playbook, Program, Reboot, Resource

FORMAT = 2
_KINDS = {kind.kind: kind for kind in get_args(Resource)}
_KINDS |= {"program": Program, "playbook": Playbook, "reboot": Reboot}
_KINDS |= {"home": Home, "job_key": JobKey}
_NAMES_OF_KINDS = {kind: name for name, kind in _KINDS.items()}


class _Alike(BaseModel, defer_build=True):
    component: str
    section: Section
    stage: Stage
    hosts: list[str]
    # Places in the list of resources, as format 1 has them.
    resources: list[int] = []
    # How far each place is from the one before, through all parts. A new resource then changes few.
    steps: list[int] = []


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"bytes": value.decode(errors="surrogateescape")}
    own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return own | ({"kind": _NAMES_OF_KINDS[type(value)]} if isinstance(value, Resource) else {})


def _from_plain(value: dict[str, Any]) -> Any:
    if value.keys() == {"bytes"}:
        return value["bytes"].encode(errors="surrogateescape")
    # As format 1 has them.
    if value.keys() == {"base64"}:
        return base64.b64decode(value["base64"])
    return value


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """A resource. That format had one kind for all commands."""
    if "precious" in fields:
        fields["needs_adopt"] = fields.pop("precious")
    if fields.get("python"):
        fields["kind"] = "program"
    elif fields.get("playbook"):
        fields |= {"kind": "playbook", "path": fields["playbook"]}
    elif fields.get("reboots"):
        fields["kind"] = "reboot"
    return fields


@dataclass(frozen=True)
class Snapshot:
    # The cluster file as it was typed.
    file: str
    parts: Sequence[Part]
    # Gives the parts with these partitions kept, closed. A stored state cannot.
    keeping: Callable[[Mapping[str, str]], Sequence[Part]] | None = None

    @cached_property
    def _state(self) -> dict[str, Any]:
        hosts: dict[Any, list[str]] = {}
        for part in self.parts:
            hosts.setdefault((part.component, part.section, part.stage, part.resources), []).append(
                part.host
            )
        places: dict[Resource, int] = {}
        parts = []
        last = 0
        for (component, section, stage, resources), names in hosts.items():
            steps = []
            for resource in resources:
                place = places.setdefault(resource, len(places))
                steps.append(place - last)
                last = place
            alike = {"component": component, "section": section, "stage": stage}
            parts.append(alike | {"hosts": names, "steps": steps})
        return {"parts": parts, "resources": list(places)}

    @cached_property
    def digest(self) -> str:
        """Comments and the file's layout do not count."""
        return hashlib.sha256(json.dumps(self._state, default=_plain).encode()).hexdigest()[:16]

    def packed(self) -> bytes:
        text = json.dumps({"format": FORMAT, "file": self.file, **self._state}, default=_plain)
        return gzip.compress(text.encode(), 1, mtime=0)


def unpack(packed: bytes) -> Snapshot:
    """Raises ValueError if it is damaged, or of a newer format."""
    try:
        stored = json.loads(gzip.decompress(packed), object_hook=_from_plain)
        if stored["format"] > FORMAT:
            raise ValueError("it was written by a newer hpcdeploy")
        adapters = {name: TypeAdapter(kind) for name, kind in _KINDS.items()}
        listed = stored["resources"]
        if stored["format"] == 1:
            listed = map(_from_format_1, listed)
        resources = [adapters[fields.pop("kind")].validate_python(fields) for fields in listed]
        parts = []
        last = 0
        for alike in map(_Alike.model_validate, stored["parts"]):
            places = alike.resources
            for step in alike.steps:
                last += step
                places.append(last)
            own = Resources(resources[place] for place in places)
            parts += [
                Part(host, alike.component, alike.section, alike.stage, own) for host in alike.hosts
            ]
        return Snapshot(stored["file"], parts)
    except (OSError, EOFError, LookupError, TypeError) as error:
        raise ValueError("it is damaged") from error
