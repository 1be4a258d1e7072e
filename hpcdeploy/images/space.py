"""Chooses where a build works, and refuses one that would fill a disk before it starts."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.envs import cache
from hpcdeploy.images.image import Image

_BASE = 300 * 10**6
_REMEDY = (
    "Free some, or point -o, APPTAINER_TMPDIR (work) or XDG_CACHE_HOME (packages) at a larger disk."
)


def work_folder(image: Image, output: Path) -> Path:
    packed = image.lock.download_bytes(image.target.platform)
    # Python unpacks to five times its size, and the CUDA libraries that make an environment large
    # to under three.
    unpacked = _BASE + min(6 * packed, int(2.5 * packed) + 2 * 10**9)
    cached = sum(
        path.stat().st_size for path in map(cache.path_of, image.kit.downloads) if path.exists()
    )
    compressed = unpacked * 2 // 3
    layer = compressed if image.has_top else 0
    fixed = [(cache.folder(), max(packed - cached, 0) + layer), (output, compressed)]
    # /var/tmp, because /tmp is often small or in memory.
    chosen = os.environ.get("APPTAINER_TMPDIR")
    choices = [Path(chosen)] if chosen else [Path(os.environ.get("TMPDIR") or "/var/tmp"), output]
    if not (usable := list(filter(_can_run_programs, choices))):
        message = f"A build cannot write and run programs in {' or '.join(map(str, choices))}."
        raise Failure(
            Problem(
                "space",
                message,
                "Point APPTAINER_TMPDIR at a local disk that is not mounted noexec.",
            )
        )
    for folder in usable:
        # The installer works on a copy of each package, and the staged ones are copies too on
        # another disk.
        copies = packed * (1 if _device(folder) == _device(cache.folder()) else 2)
        if not (lacks := _shortfall([*fixed, (folder, unpacked + copies)])):
            return folder.absolute()
    raise Failure(Problem("space", f"Building {image.name} needs {lacks}.", _REMEDY))


def _can_run_programs(folder: Path) -> bool:
    return (
        os.access(_existing(folder), os.W_OK)
        and not os.statvfs(_existing(folder)).f_flag & os.ST_NOEXEC
    )


def require(folder: Path, size: int, purpose: str) -> None:
    if lacks := _shortfall([(folder, size)]):
        raise Failure(
            Problem(
                "space", f"{purpose} needs {lacks}.", "Free some, or give another folder with -o."
            )
        )


def _shortfall(needs: Iterable[tuple[Path, int]]) -> str | None:
    totals, places = Counter[int](), dict[int, Path]()
    for folder, size in needs:
        totals[_device(folder)] += size
        places[_device(folder)] = folder
    for device, total in totals.items():
        if total > (free := shutil.disk_usage(_existing(places[device])).free):
            return (
                f"about {total / 1e9:.1f} GB on the disk of {places[device]}, "
                f"which has {free / 1e9:.1f} GB free"
            )
    return None


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def _device(path: Path) -> int:
    return _existing(path).stat().st_dev
