"""What one component wants on one host, and the order in which such parts are applied."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.models.base import Section
from hpcdeploy.state.resources import Resource

Stage = Literal[
    "access",
    "base",
    "servers",
    "mounts",
    "drivers",
    "controller",
    "nodes",
    "software",
    "site",
    "cleanup",
]
STAGES: tuple[Stage, ...] = get_args(Stage)
_FILES: tuple[Stage, ...] = ("base", "servers", "mounts")
# What a stage needs on its own host. `mounts` also needs its servers' `servers`, and `nodes` the
# `controller`.
NEEDS: dict[Stage, tuple[Stage, ...]] = {
    # Only a plan puts anything here: what takes users' access back.
    "access": (),
    "base": (),
    "servers": ("base",),
    "mounts": ("base", "servers"),
    "drivers": ("base",),
    "controller": _FILES,
    "nodes": (*_FILES, "drivers"),
    "software": _FILES,
    "site": _FILES,
    # It runs after the rollout.
    "cleanup": ("base", "servers"),
}


class Resources(tuple[Resource, ...]):
    """Each resource once. Many hosts can share one of these, so it is hashed only once."""

    @classmethod
    def of(cls, resources: Iterable[Resource]) -> "Resources":
        """Two volumes, say, may need the same package."""
        if isinstance(resources, cls):
            return resources
        return cls({resource.id: resource for resource in resources}.values())

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Part:
    host: str
    component: str
    section: Section
    stage: Stage
    resources: tuple[Resource, ...]


def state_folder(cluster: Cluster) -> str:
    """Where a host keeps its ownership records, originals and service digests, and the controller
    its secrets.
    """
    root = "/var/lib/hpcdeploy" if cluster.spec.become else f"{cluster.prefix}/.state"
    return f"{root}/{cluster.name}"


def write_once(parts: Iterable[Part]) -> Iterator[Part]:
    """Leave each resource on shared storage to the first host that has it.

    Every part is given back, if empty.
    """
    taken: set[tuple[str, str]] = set()
    # What is left for the later ones of hosts that want the same.
    left: dict[tuple[Resource, ...], Resources] = {}
    for part in parts:
        if (kept := left.get(part.resources)) is None:
            kept = Resources(r for r in part.resources if (r.storage, r.id) not in taken)
            taken.update((r.storage, r.id) for r in kept if r.storage)
            left[part.resources] = Resources(r for r in kept if not r.storage)
        yield replace(part, resources=kept)
