"""bundle: one folder with all that `apply` would download, for a site with no route out."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.base import effects
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem, newer_format
from hpcdeploy.envs import cache
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.text import read_text

FORMAT = 1
_MANIFEST = "bundle.json"
_NAME = re.compile(r"(packages|images)/\.?[\w][\w.+!%-]*")
_REMEDY = "Make it again with `hpcdeploy bundle`, and copy the whole folder."


@dataclass(frozen=True)
class BundleRequest:
    source: Source
    output: Path


@dataclass
class BundleResult(Outcome):
    folder: Path | None = None
    files: int = 0
    bytes: int = 0


def bundle(request: BundleRequest, listener: Listener) -> BundleResult:
    from hpcdeploy.envs import building, locks
    from hpcdeploy.images import delivery
    from hpcdeploy.operations.plan import wanted
    from hpcdeploy.playbooks.tree import downloads, image_files

    result = BundleResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        output = request.output
        if (
            output.exists()
            and not (output / _MANIFEST).exists()
            and (output.is_file() or any(output.iterdir()))
        ):
            message = "It holds something else than a bundle."
            raise BadInput(
                Problem("output", message, "Name another folder with -o.", file=str(output))
            )
        parts = wanted(cluster, listener, write_locks=True).parts
        needed, images = downloads(parts), image_files(parts)
        building.for_downloads(
            cluster, locks.for_use(cluster, locks.deployed(cluster), listener.say), needed, listener
        )
        cache.fetch_aloud(needed, listener)
        result.add(delivery.prepare(cluster, images, listener))
        files = [*map(cache.path_of, needed), *map(delivery.cached, images)]
        # Without its note, an image would be built again.
        files += [
            note for file in files if (note := file.with_name(f".{file.name}.built")).exists()
        ]
        # Fetching has just verified these.
        known = {cache.path_of(one): one.sha256 for one in needed if not one.is_built}
        digests = {
            str(file.relative_to(cache.folder())): known.get(file) or cache.sha256(file)
            for file in files
        }
        effects.changing()
        output.mkdir(parents=True, exist_ok=True)
        (output / _MANIFEST).write_text(json.dumps({"format": FORMAT, "sha256": digests}, indent=1))
        for name, digest in digests.items():
            _copy(cache.folder() / name, output / name, digest)
        result.folder = output
        result.files = len(files)
        result.bytes = sum(file.stat().st_size for file in files)
    return result


def take_in(folder: Path, listener: Listener) -> None:
    """Fills this machine's cache from a bundle."""
    manifest = folder / _MANIFEST
    try:
        stored = json.loads(read_text(manifest, _REMEDY))
        if stored["format"] > FORMAT:
            raise newer_format("The bundle", stored["format"], str(manifest))
        listener.doing(f"Reading {folder}")
        for name, digest in stored["sha256"].items():
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} is no file of a bundle")
            _copy(folder / name, cache.folder() / name, digest)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"The bundle cannot be used: {error}."
        raise BadInput(Problem("bundle", message, _REMEDY, file=str(folder))) from None


def _copy(source: Path, target: Path, digest: str) -> None:
    if target.exists() and cache.remembered_sha256(target) == digest:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        shutil.copyfile(source, partial)
        if cache.sha256(partial) != digest:
            raise ValueError(f"{source.name} is damaged")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
