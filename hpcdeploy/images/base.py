"""What an image starts from."""

import os
from dataclasses import dataclass
from pathlib import Path

import yaml

from hpcdeploy.base import image_uri
from hpcdeploy.base.problems import BadInput
from hpcdeploy.envs import cache, sources
from hpcdeploy.images import templates
from hpcdeploy.spec.cluster import Cluster


@dataclass(frozen=True)
class Base:
    # As a definition's header has them.
    bootstrap: str
    source: str
    # The same wherever a local base lies, and different when its content is.
    identity: str

    @property
    def argument(self) -> str:
        return (
            self.source if self.bootstrap == "localimage" else f"{self.bootstrap}://{self.source}"
        )


def official(system: str | None) -> str | None:
    found: str | None = yaml.load(templates.read("bases.yaml"), yaml.CSafeLoader).get(system)
    return found


def base(cluster: Cluster, name: str) -> Base:
    assert cluster.spec.images
    given = cluster.spec.images.build[name].base or f"docker://{official(cluster.spec.os)}"
    if "://" in given:
        scheme, _, rest = image_uri.image(given).source.partition("://")
        return Base(scheme, rest, rest)
    path = cluster.local_path(given).resolve()
    try:
        if "#" in str(path) or "{{" in str(path):
            raise OSError(0, "A definition cannot name a path with # or {{", str(path))
        if path.is_dir() and not os.path.lexists(path / "bin"):
            raise OSError(0, "The folder is not a root file system", str(path))
        return Base(
            "localimage",
            str(path),
            f"sha256:{_tree_digest(path) if path.is_dir() else cache.sha256(path)}",
        )
    except OSError as error:
        message = f"{error.strerror}: {error.filename}."
        remedy = "Give a docker:// or oras:// URI, or a SIF or folder that you can read."
        raise BadInput(
            cluster.document.problem(("images", "build", name, "base"), "base", message, remedy)
        ) from None


def _tree_digest(root: Path) -> str:
    """Of what reaches the image."""

    def stop(error: OSError) -> None:
        raise error

    paths = []
    for folder, folders, files in os.walk(root, onerror=stop):
        folders.sort()
        here = Path(folder)
        paths += [here / name for name in sorted([*folders, *files])]
    return sources.tree_digest(root, paths)
