"""What an image gets besides its environment: the base system's packages, files and commands."""

import stat
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from hpcdeploy.base.problems import BadInput
from hpcdeploy.envs import request, sources
from hpcdeploy.images import templates
from hpcdeploy.spec.cluster import Cluster


@dataclass(frozen=True)
class Additions:
    # By their names in /opt/staging. Either is absent if it would do nothing.
    scripts: dict[str, str]
    # This machine's files, by their paths in /opt/staging.
    files: dict[str, Path]
    # Where files/0, files/1 and so on go in the image.
    destinations: list[str]
    # Whether steps.sh has commands of the user's.
    runs: bool

    def places(self) -> dict[PurePosixPath, Path]:
        """This machine's files, by their paths in the image."""
        found = {}
        for name, source in self.files.items():
            _, index, *below = name.split("/")
            found[PurePosixPath(self.destinations[int(index)], *below)] = source
        return found


def additions(cluster: Cluster, name: str) -> Additions:
    assert cluster.spec.images
    spec = cluster.spec.images.build[name]
    files: dict[str, Path] = {}
    copies = []
    for index, (destination, given) in enumerate(sorted(spec.files.items())):
        root = cluster.local_path(given).resolve()
        paths = _readable(cluster, ("images", "build", name, "files", destination), root)
        files |= {str(Path(f"files/{index}", path.relative_to(root))): path for path in paths}
        digest = sources.tree_digest(root if root.is_dir() else root.parent, paths)
        copies.append((index, destination, digest))
    scripts = {}
    if spec.packages:
        scripts["system.sh"] = templates.render("system.sh", packages=spec.packages)
    if copies or spec.run:
        scripts["steps.sh"] = templates.render("steps.sh", copies=copies, commands=spec.run)
    return Additions(scripts, files, sorted(spec.files), bool(spec.run))


def _readable(cluster: Cluster, key: tuple[str, ...], root: Path) -> list[Path]:
    def refusal(message: str, remedy: str) -> BadInput:
        return BadInput(cluster.document.problem(key, "no-file", message, remedy))

    paths = sources.project_files(root, request.ignored(cluster)) if root.is_dir() else [root]
    if not paths or not root.exists():
        raise refusal(
            f"There is nothing to copy at {root}.", "Give its path from this file's folder."
        )
    # Under a strict umask nothing is for others to read, and the mode then says nothing.
    if cluster.document.path.stat().st_mode & stat.S_IROTH:
        for path in paths:
            if not path.lstat().st_mode & stat.S_IROTH:
                message = f"{path} is private, and whoever has the image could read it."
                raise refusal(message, "Leave it out, or run `chmod o+r` on it.")
    return paths
