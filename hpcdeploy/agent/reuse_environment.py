"""Starts a new version of an environment from an installed one, so that only the packages that
differ have to be sent and stored.

Files are hard links into the earlier version. Those that hold their own path are copied, with the
new path in its place. That is safe in any file, since all versions' paths have one length.
"""

from __future__ import annotations

import csv
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

RECORD = "etc/hpcdeploy/packages.json"
# What every install writes for itself.
_OWN = re.compile(r"etc/hpcdeploy/|conda-meta/(history|frozen)$|lib/[^/]+/EXTERNALLY-MANAGED$")
_BYTECODE = re.compile(r"__pycache__/([^/]+)\.cpython-[^/]+\.pyc$")
_CONDA = re.compile(r"(.+)\.(?:conda|tar\.bz2)")
_PYTHON = re.compile(r"python-(\d+\.\d+)\.[^-]+-.*_(\w+)\.(?:conda|tar\.bz2)")
_LINK_SCRIPT = re.compile(r"bin/\..+-(post-link|pre-unlink)\.sh")


def _entries(prefix: Path, below: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each with its path from the prefix. A folder comes before what it holds."""
    with os.scandir(f"{prefix}/{below}") as listing:
        entries = list(listing)
    for entry in entries:
        path = below + entry.name
        if not _OWN.match(path):
            yield path, entry
            if entry.is_dir(follow_symlinks=False):
                yield from _entries(prefix, f"{path}/")


def _signature(prefix: Path) -> str:
    """It changes with any file but bytecode, which Python may add."""
    lines = []
    for path, entry in _entries(prefix):
        if not entry.is_dir(follow_symlinks=False) and "__pycache__/" not in path:
            status = entry.stat(follow_symlinks=False)
            lines.append(f"{path} {status.st_size} {int(status.st_mtime)} {status.st_mode}")
    return hashlib.sha256(os.fsencode("\n".join(sorted(lines)))).hexdigest()


def _source_of(path: str) -> str:
    return _BYTECODE.sub(r"\1.py", path) if path.endswith(".pyc") else path


def _files_by_package(prefix: Path, packages: Mapping[str, str]) -> dict[str, set[str]]:
    def plain(name: str) -> str:
        return re.sub(r"[_.]+", "_", name.partition("-")[0]).lower()

    wheels = {plain(found.name): found for found in prefix.glob("lib/*/site-packages/*.dist-info")}
    files = {}
    for package in packages:
        if conda := _CONDA.fullmatch(package):
            record = f"conda-meta/{conda[1]}.json"
            files[package] = {record, *json.loads((prefix / record).read_bytes())["files"]}
        else:
            folder = wheels[plain(package)]
            # lib/python3.1 is a link to lib/python3.1x.
            site = folder.parent.resolve().relative_to(prefix.resolve())
            rows = csv.reader((folder / "RECORD").read_text("utf-8").splitlines())
            files[package] = {os.path.normpath(f"{site}/{row[0]}") for row in rows if row}
    return files


def write_record(prefix: Path, packages: Mapping[str, str], linked: set[str]) -> None:
    """`packages` has each file's sha256. What is `linked` is known not to hold the prefix."""
    # Python corrects the path in bytecode as it loads that.
    unknown = [
        path
        for path, entry in _entries(prefix)
        if path not in linked and entry.is_file(follow_symlinks=False) and path[-4:] != ".pyc"
    ]
    found = subprocess.run(
        ["xargs", "-0r", "grep", "-alFZ", "-e", str(prefix), "--"],
        input=os.fsencode("\0".join(unknown)),
        cwd=prefix,
        env={"PATH": os.defpath, "LC_ALL": "C"},
        stdout=subprocess.PIPE,
    )
    record = {
        "prefix": str(prefix),
        "packages": packages,
        "with_prefix": os.fsdecode(found.stdout).split("\0")[:-1],
        "signature": _signature(prefix),
    }
    (prefix / RECORD).write_text(json.dumps(record))


def _python(packages: Mapping[str, str]) -> list[tuple[str, ...]]:
    """What decides the folder that Python's packages lie in."""
    return [found.groups() for found in map(_PYTHON.fullmatch, packages) if found]


def choose(prefix: Path, packages: Mapping[str, str]) -> tuple[Path, list[str]] | None:
    """The version to start from, and the packages that it gives."""
    candidates = []
    for file in prefix.parent.glob(f"*/{RECORD}"):
        earlier = file.parents[2]
        if earlier != prefix and file.with_name("installed").exists():
            record = json.loads(file.read_bytes())
            kept = [name for name, own in record["packages"].items() if packages.get(name) == own]
            in_place = record["prefix"] == str(earlier) and len(earlier.name) == len(prefix.name)
            if kept and in_place and _python(record["packages"]) == _python(packages):
                candidates.append((len(kept), earlier, kept, record))
    for _, earlier, kept, record in sorted(candidates, reverse=True):
        if _signature(earlier) == record["signature"]:
            staying, going = _split(earlier, record["packages"], kept)
            # Taking such a package's files away would not undo its install.
            if not staying & going and not any(map(_LINK_SCRIPT.fullmatch, going)):
                return earlier, kept
    return None


def _split(
    earlier: Path, packages: Mapping[str, str], kept: list[str]
) -> tuple[set[str], set[str]]:
    """The files of the packages that stay, and of those that go."""
    staying: set[str] = set()
    going: set[str] = set()
    for package, files in _files_by_package(earlier, packages).items():
        (staying if package in kept else going).update(files)
    return staying, going


def clone(earlier: Path, prefix: Path, kept: list[str]) -> set[str]:
    """Gives the paths that are hard links."""
    record = json.loads((earlier / RECORD).read_bytes())
    staying, going = _split(earlier, record["packages"], kept)
    with_prefix = set(record["with_prefix"])
    old, new = os.fsencode(earlier), os.fsencode(prefix)
    linked = set()
    folders = []
    prefix.mkdir()
    for path, entry in _entries(earlier):
        source, target = _source_of(path), f"{prefix}/{path}"
        if path in going or source in going:
            continue
        if entry.is_symlink():
            os.symlink(os.fsencode(os.readlink(entry)).replace(old, new), target)
        elif entry.is_dir():
            os.mkdir(target)
            folders.append(path)
        elif source in staying and source not in with_prefix and _link(entry.path, target):
            linked.add(path)
        else:
            Path(target).write_bytes(Path(entry).read_bytes().replace(old, new))
            # With its time, which its bytecode holds.
            shutil.copystat(entry, target)
            # It may be a cache that a package's script writes again.
            os.chmod(target, entry.stat().st_mode | 0o200)
    # Python would import an empty folder as a package.
    for path in reversed(folders):
        if not os.listdir(prefix / path) and os.listdir(earlier / path):
            os.rmdir(prefix / path)
    return linked


def _link(source: str, target: str) -> bool:
    """Some shared file systems have no hard links between folders."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True
