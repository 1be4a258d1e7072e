"""Packages that come from this machine or as source code: their hashes, and getting their files."""

import hashlib
import os
import re
import shutil
import stat
import subprocess
import tarfile
import zipfile
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.envs import cache
from hpcdeploy.envs.lockfile import Locked
from hpcdeploy.state.resources import Download

_MAX_FILES = 50_000
_MAX_BYTES = 2**30
# What tools leave in a project's folder, hpcdeploy among them.
_LEFT_BY_TOOLS = (
    *(".git", "__pycache__", "*.egg-info", ".*_cache", ".ipynb_checkpoints", ".hpcdeploy*"),
    *("*.conda-lock.yml", "*.sif", ".*.sif.*", "slurm-*.out"),
)
# What `submit` leaves where it is run. Deeper in a project, such a file may be its data.
_JOB_LOG = re.compile(r".+(-[0-9]+\.log|\.o[0-9]+)")
# A folder that holds one of these is an environment, a root file system, or hpcdeploy's output.
_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "etc/passwd", ".hpcdeploy-rendered")
_GIT_REMEDY = "Check the address, and that `git clone` of it works here without a question."


class Commit(NamedTuple):
    repository: str
    commit: str
    subdirectory: str = ""

    @classmethod
    def of(cls, url: str) -> "Commit":
        repository, _, commit = url.removeprefix("git+").partition("#")[0].rpartition("@")
        return cls(repository, commit, _subdirectory(url))

    @property
    def url(self) -> str:
        fragment = f"#subdirectory={self.subdirectory}" if self.subdirectory else ""
        return f"git+{self.repository}@{self.commit}{fragment}"

    @property
    def sha256(self) -> str:
        """git itself checks the files against the commit."""
        return hashlib.sha256(f"{self.commit} {self.subdirectory}".encode()).hexdigest()


def _subdirectory(url: str) -> str:
    return dict(parse_qsl(url.partition("#")[2])).get("subdirectory", "")


def digest(path: Path, ignored: Collection[Path]) -> str:
    """Of a file, or of a project's source files."""
    if not path.is_dir():
        return cache.remembered_sha256(path)
    return tree_digest(path, project_files(path, ignored))


def tree_digest(root: Path, paths: list[Path]) -> str:
    """Of names, contents, links and the right to execute."""
    total = hashlib.sha256()
    # Path.relative_to would take as long as the hashing.
    depth = len(root.parts)
    for path in paths:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            what = f"link {os.readlink(path)}"
        elif stat.S_ISREG(mode):
            what = f"file {cache.remembered_sha256(path)} {bool(mode & 0o111)}"
        else:
            what = "other"
        total.update(os.fsencode(f"{'/'.join(path.parts[depth:])}\0{what}\0"))
    return total.hexdigest()


def project_files(folder: Path, ignored: Collection[Path]) -> list[Path]:
    """Its files, without those that git ignores and those that tools leave there."""
    found, size = [], 0
    logs = [path for path in folder.iterdir() if _JOB_LOG.fullmatch(path.name)]
    for path in _walk(folder, {*ignored, *logs, *_ignored_by_git(folder)}):
        found.append(path)
        size += path.lstat().st_size
        if len(found) > _MAX_FILES or size > _MAX_BYTES:
            message = f"It holds over {_MAX_FILES:,} files or {_MAX_BYTES // 2**30} GiB."
            remedy = "Move data out of the project's folder, or have git ignore it."
            raise BadInput(Problem("limit", message, remedy, file=str(folder)))
    return found


def _ignored_by_git(folder: Path) -> list[Path]:
    in_repository = any((parent / ".git").exists() for parent in (folder, *folder.parents))
    others = ("ls-files", "-z", "--others", "--directory")
    if not in_repository:
        return [folder / "build", folder / "dist"]
    # Only the repository's own rules, so that every clone gives the same hash.
    names = _git(folder, *others, "--ignored", "--exclude-per-directory=.gitignore").split("\0")
    if "./" in names:
        return [folder / "build", folder / "dist"]
    built = [name for name in _git(folder, *others).split("\0") if name in ("build/", "dist/")]
    return [folder / name for name in (*names, *built) if name]


def _walk(folder: Path, ignored: Collection[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path in ignored or any(fnmatch(path.name, pattern) for pattern in _LEFT_BY_TOOLS):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and not any(os.path.lexists(path / mark) for mark in _MARKS):
            yield from _walk(path, ignored)


def unpack(entry: Locked, into: Path, ignored: Collection[Path]) -> Path:
    """Puts the locked source into a new folder, and gives the folder with its build files."""
    if entry.url.startswith("git+"):
        source = Commit.of(entry.url)
        _git(into.parent, "clone", "--quiet", "--no-checkout", "--", source.repository, str(into))
        # The commit may lie on no branch, as that of a pull request does.
        if not _git(into, "rev-list", "--ignore-missing", "--max-count=1", source.commit):
            _git(into, "fetch", "--quiet", "origin", source.commit)
        _git(into, "checkout", "--quiet", "--detach", source.commit)
        _git(into, "submodule", "--quiet", "update", "--init", "--recursive")
    elif entry.path and entry.path.is_dir():
        _copy_project(entry.path, into, ignored)
    else:
        into = _unpack_archive(entry, into)
    return into / _subdirectory(entry.url)


def _copy_project(folder: Path, into: Path, ignored: Collection[Path]) -> None:
    """A copy, because a build writes into its folder, and would pack what it left there before."""
    if (folder / ".git").exists():
        # For projects that take their version or their list of files from git.
        _git(folder, "clone", "--quiet", "--shared", "--no-checkout", ".", str(into))
        _git(into, "reset", "--quiet")
    for path in project_files(folder, ignored):
        copy = into / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy, follow_symlinks=False)


def _unpack_archive(entry: Locked, into: Path) -> Path:
    url = entry.path.as_uri() if entry.path else entry.url.partition("#")[0]
    download = Download(f"{entry.name}-source", url, entry.hash.sha256)
    cache.fetch([download], lambda *_: None)
    file = cache.path_of(download)
    try:
        if tarfile.is_tarfile(file):
            with tarfile.open(file) as archive:
                archive.extractall(into, filter="data")
        else:
            with zipfile.ZipFile(file) as zipped:
                zipped.extractall(into)
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        message = f"The source of {entry.name} cannot be unpacked: {error}."
        raise Failure(Problem("build", message, "Choose another release.")) from None
    inside = list(into.iterdir())
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else into


def _git(folder: Path, *arguments: str) -> str:
    variables = os.environ | cache.proxy_variables() | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise Failure(Problem("git", "This machine has no git.", "Install it.")) from None
    if done.returncode:
        said = cache.without_credentials(done.stderr.decode(errors="replace")).strip()
        raise Failure(Problem("git", f"git {arguments[0]} failed:\n{said}", _GIT_REMEDY))
    return os.fsdecode(done.stdout)
