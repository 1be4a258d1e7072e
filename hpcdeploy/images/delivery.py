"""The images that hosts get: where each lies there, and how it comes to the admin's machine first."""

import hashlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpcdeploy.base import image_uri
from hpcdeploy.base.image_uri import Uri
from hpcdeploy.base.problems import Problem
from hpcdeploy.envs import cache, locks
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.envs.request import TOOLS
from hpcdeploy.images import programs, transfer
from hpcdeploy.images.build import build
from hpcdeploy.images.image import Image, describe
from hpcdeploy.images.site import registry
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.progress import Progress
from hpcdeploy.state.resources import ImageFile


@dataclass(frozen=True)
class Delivery:
    file: ImageFile
    uri: Uri | None
    # None for one that is pulled.
    built: Image | None


def names(cluster: Cluster) -> list[str]:
    return (
        sorted([*cluster.spec.images.build, *cluster.spec.images.pull])
        if cluster.spec.images
        else []
    )


def hosts(cluster: Cluster, name: str) -> list[Host]:
    assert cluster.spec.images
    if built := cluster.spec.images.build.get(name):
        return cluster.environment_hosts(built.environment)
    return cluster.with_role("controller", "login", "compute")


def delivery(cluster: Cluster, name: str, locked: Mapping[str, Lock]) -> Delivery:
    assert cluster.spec.images
    place = registry(cluster)
    if spec := cluster.spec.images.build.get(name):
        image = describe(cluster, name, locked[spec.environment])
        script = f'apptainer build --force "$1.partial" containers/{name}.def\nmv "$1.partial" "$1"'
        return Delivery(
            ImageFile(name, image.tag, script),
            place.address.below(name, image.tag) if place else None,
            image,
        )
    uri = image_uri.image(cluster.spec.images.pull[name])
    key, plain = (
        place and place.key_for(uri),
        (" --no-https" if place and not place.https_for(uri) else ""),
    )
    lines = [
        'trap \'rm -f "$1.partial" "$1.pem"\' EXIT',
        f'apptainer pull --force{plain} "$1.partial" {shlex.quote(uri.source)}',
    ]
    lines += (
        [f'printf %s {shlex.quote(key)} > "$1.pem"', 'apptainer verify --key "$1.pem" "$1.partial"']
        if key
        else []
    )
    # With the key, so that what was pulled without it is not taken for verified.
    version = hashlib.sha256(f"{uri} {key}".encode()).hexdigest()[:16]
    return Delivery(
        ImageFile(name, version, "\n".join([*lines, 'mv "$1.partial" "$1"'])), uri, None
    )


def cached(image: ImageFile) -> Path:
    return cache.folder() / "images" / image.cache_name


def prepare(cluster: Cluster, needed: Sequence[ImageFile], progress: Progress) -> list[Problem]:
    """Build or pull into the cache. Gives the warnings."""
    if not needed:
        return []
    locked, place, warnings = (
        locks.for_use(cluster, locks.deployed(cluster), progress.say),
        registry(cluster),
        [],
    )
    for wanted in needed:
        found, file = delivery(cluster, wanted.name, locked), cached(wanted)
        file.parent.mkdir(parents=True, exist_ok=True)
        if found.built:
            warnings += build(cluster, found.built, locked[TOOLS], file, progress).warnings
        elif found.uri and not file.exists():
            progress.say(f"Pulling {found.uri}")
            https, key = (
                (place.https_for(found.uri), place.key_for(found.uri)) if place else (True, None)
            )
            apptainer = programs.apptainer(progress, locked[TOOLS])
            transfer.pull(
                replace(apptainer, logs_in=not place or place.shares_host(found.uri)),
                found.uri,
                file,
                https,
                key,
            )
    return warnings
