"""The top of an image: a folder with what is added to its layer."""

import os
import shutil
import stat
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path, PurePosixPath

from hpcdeploy.images.additions import Additions

# What programs read without being told to, and what a build uses itself.
_SYSTEM = (
    *("/etc/", "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/"),
    *("/opt/env/", "/opt/image/", "/opt/staging/", "/.singularity.d/"),
)
# Python runs these whenever it starts.
_AT_START = ("*.pth", "sitecustomize*", "usercustomize*")

# By path, what tells that it is still the same.
Stamps = dict[str, tuple[int, ...]]


def is_apart(added: Additions) -> bool:
    """Whether the additions are plain copies, which have no effect on the rest of the image."""
    destinations = [PurePosixPath(destination) for destination in added.destinations]
    if added.runs or any(a.is_relative_to(b) for a, b in permutations(destinations, 2)):
        return False
    places = [f"{place}/" for place in added.places()]
    return not any(a.startswith(b) or b.startswith(a) for a in places for b in _SYSTEM)


def project_is_apart(installed: Path) -> bool:
    """Whether it has only modules, programs and data, which do nothing until they are used."""
    prefix = installed / "opt/env"
    if not set(os.listdir(prefix)) <= {"bin", "lib", "share"}:
        return False
    if any(not path.name.startswith("python3.") for path in prefix.glob("lib/*")):
        return False
    return not any(any(prefix.glob(f"lib/*/site-packages/{name}")) for name in _AT_START)


def copy_files(added: Additions, top: Path) -> None:
    for place, source in added.places().items():
        copy = top / place.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy, follow_symlinks=False)


def stamps(root: Path) -> Stamps:
    return dict(_stamps(str(root), ""))


def _stamps(folder: str, relative: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    for entry in list(os.scandir(folder)):
        found = entry.stat(follow_symlinks=False)
        if stat.S_ISDIR(found.st_mode):
            yield relative + entry.name, (found.st_mode,)
            yield from _stamps(entry.path, f"{relative}{entry.name}/")
        else:
            yield relative + entry.name, (found.st_mode, found.st_mtime_ns, found.st_ctime_ns)


def copy_what_is_new(root: Path, before: Stamps, top: Path) -> bool:
    """False if something was changed or removed. It would stay in the layer's data, for anyone to
    dig out.
    """
    after = stamps(root)
    if not before.items() <= after.items():
        return False
    for path, (mode, *_) in after.items():
        if path in before:
            continue
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISDIR(mode):
            (top / path).mkdir()
            (top / path).chmod(stat.S_IMODE(mode) | stat.S_IRWXU)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            shutil.copy(root / path, top / path, follow_symlinks=False)
    return True
