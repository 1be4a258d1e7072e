"""Builds an image without root, so that one lock and one base give the same bytes on any machine."""

import contextlib
import fcntl
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.base.problems import Problem
from hpcdeploy.envs import cache, local, lockfile
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.images import space, workshop
from hpcdeploy.images.image import Image
from hpcdeploy.images.making import FORMAT, Making
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress


@dataclass(frozen=True)
class Built:
    file: Path
    digest: str
    fresh: bool
    warnings: list[Problem]


def build(
    cluster: Cluster, image: Image, tools: Lock, file: Path, progress: Progress, https: bool = True
) -> Built:
    """Leaves `file` as it is if it was built from the same inputs, and as it was if the build
    fails.
    """
    inputs = f"{FORMAT} {image.tag} {lockfile.digest(tools.package)}"
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_name(f".{file.name}.built").open(
        "a+", encoding="ascii", errors="replace"
    ) as note:
        with contextlib.suppress(OSError):  # Lustre can be mounted without locks.
            fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        noted, _, digest = note.read().strip().rpartition(" ")
        if noted == inputs and file.is_file() and digest == cache.sha256(file):
            return Built(file, f"sha256:{digest}", False, [])
        partial = file.absolute().with_name(f".{file.name}.partial")
        try:
            partial.unlink(missing_ok=True)
            local.require_platform([image.target.platform])
            parent = space.work_folder(image, file.parent)
            with workshop.opened(parent, file, tools, progress) as shop:
                digest, warnings = Making(cluster, image, tools, shop, progress, https).run(partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
            if not file.exists():
                Path(note.name).unlink(missing_ok=True)
        note.truncate(0)
        note.write(f"{inputs} {digest}\n")
    return Built(file, f"sha256:{digest}", True, warnings)
