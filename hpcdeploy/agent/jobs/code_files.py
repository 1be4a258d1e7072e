"""Which files of a user's project are code, as against data, checkpoints and results."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from hpcdeploy.base.problems import BadInput, Problem

MARKER = ".nosnapshot"
_MOST_BYTES = 100 * 2**20
_MOST_FILES = 10_000
_MOST_SEEN = 200_000
# A file that is neither a program nor settings is data above this size.
_SMALL = 2**20
# A folder with more entries, and no program among them, is data.
_CROWDED = 1000
_PROGRAM = re.compile(r".*\.(py|pyx|sh|bash|R|jl|lua|c|cc|cpp|cu|cuh|h|hpp)", re.DOTALL)
_SETTINGS = re.compile(r".*\.(ya?ml|toml|cfg|ini|conf|gin|jsonnet|j2|jinja)", re.DOTALL)
_SMALL_SETTINGS = (".json", ".txt")
_DATA = re.compile(
    r".*\.(pt|pth|ckpt|safetensors|bin|np[yz]|pkl|h5|hdf5|parquet|arrow|csv|tsv|jsonl|tar|gz|zip"
    r"|db|log|out|png|jpe?g|gif|pdf|ipynb|log\.json)",
    re.DOTALL,
)
# Unless git tracks something in them.
_NO_CODE = re.compile(
    r"\..*|__pycache__|node_modules|wandb|mlruns|multirun|lightning_logs|outputs?|runs|logs|results"
    r"|checkpoints?|.*\.sweep",
    re.DOTALL,
)


def git(folder: Path, *words: str) -> bytes | None:
    """None outside a repository, or with no git."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(["git", "-C", folder, *words], stderr=subprocess.DEVNULL)
    return None


def is_code(name: str) -> bool:
    return bool(_PROGRAM.fullmatch(name) or _SETTINGS.fullmatch(name))


def _listed(root: Path, *options: str) -> set[str]:
    names = os.fsdecode(git(root, "ls-files", "-z", *options) or b"").split("\0")
    return {name.rstrip("/") for name in names if name}


def folders_of(files: Collection[str]) -> set[str]:
    direct = {os.path.dirname(file) for file in files}
    return {"", *direct, *(str(up) for one in direct for up in Path(one).parents if up.name)}


class _Walk:
    def __init__(self, root: Path, named: Collection[str]) -> None:
        self._root = root
        self._named = named
        self._tracked = _listed(root, "--recurse-submodules")
        self._ignored = _listed(root, "--others", "--ignored", "--exclude-standard", "--directory")
        self._wanted_folders = folders_of([*self._tracked, *named])
        self._seen: Counter[str] = Counter()
        self._seen_in_all = 0

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        is_wanted = folder in self._wanted_folders
        if not is_wanted and (folder in self._ignored or _NO_CODE.fullmatch(Path(folder).name)):
            return []
        entries = []
        has_program = False
        with contextlib.suppress(PermissionError), os.scandir(self._root / folder) as listing:
            for entry in listing:
                entries.append(entry)
                has_program = has_program or bool(_PROGRAM.fullmatch(entry.name))
                if len(entries) > _CROWDED and not (has_program or is_wanted):
                    return []
        if folder and any(one.name in (MARKER, "pyvenv.cfg", "conda-meta") for one in entries):
            return []
        self._seen[folder.partition("/")[0]] += len(entries)
        self._seen_in_all += len(entries)
        if self._seen_in_all > _MOST_SEEN:
            raise _too_large(f"over {_MOST_SEEN:,} files to look at", self._seen)
        return entries

    def files(self, folder: str = "") -> Iterator[tuple[str, int]]:
        """Each with its size."""
        entries = self._entries(folder)
        holds_settings = Path(folder).name.startswith("conf") or any(
            is_code(entry.name) for entry in entries
        )
        for entry in entries:
            path = os.path.join(folder, entry.name)
            if entry.is_dir(follow_symlinks=False):
                yield from self.files(path)
            elif os.path.isfile(entry) and not _DATA.fullmatch(entry.name):
                may_be_code = (
                    path in self._tracked
                    or path in self._named
                    or (holds_settings and entry.name.endswith(_SMALL_SETTINGS))
                    or (holds_settings and os.access(entry, os.X_OK))
                )
                if is_code(entry.name) or (may_be_code and entry.stat().st_size <= _SMALL):
                    yield path, entry.stat().st_size


def _too_large(what: str, shares: Counter[str]) -> BadInput:
    ((largest, _),) = shares.most_common(1)
    message = f"The snapshot would have {what}. The largest part is {largest or 'the top folder'}."
    remedy = f"If a folder holds no code, put an empty file named {MARKER} in it."
    return BadInput(Problem("snapshot-too-large", message, remedy))


def code_files(root: Path, named: Collection[str]) -> list[str]:
    """Below `root`, as are the files that the command names."""
    sizes = dict(_Walk(root, named).files())
    counts: Counter[str] = Counter()
    weights: Counter[str] = Counter()
    for path, size in sizes.items():
        counts[path.partition("/")[0]] += 1
        weights[path.partition("/")[0]] += size
    if len(sizes) > _MOST_FILES:
        raise _too_large(f"{len(sizes):,} files, and may have {_MOST_FILES:,}", counts)
    if (total := sum(sizes.values())) > _MOST_BYTES:
        raise _too_large(f"{total >> 20:,} MiB, and may have {_MOST_BYTES >> 20}", weights)
    return sorted(sizes)
