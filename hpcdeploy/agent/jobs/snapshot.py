"""A copy of a user's code, for a job to run in.

The copy is the job's working folder, so that a script finds its neighbours as they were. Everything
else in it is a link into the project, and what the job adds is moved to the project.
"""

from __future__ import annotations

import contextlib
import fcntl
import filecmp
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from hpcdeploy.agent.jobs.code_files import code_files, folders_of, git, is_code
from hpcdeploy.agent.jobs.own_environment import project_folder
from hpcdeploy.agent.jobs.ranks import exit_code
from hpcdeploy.base import effects
from hpcdeploy.base.problems import BadInput, Problem, newer_format

FORMAT = 1
_HOME = ".hpcdeploy"
# They are neither linked nor moved.
_PRIVATE = (_HOME, ".git", "__pycache__")
# Each running trial has a shared lock on this file of the snapshot.
_IN_USE = "in-use"
_SHOW_SECONDS = 10
_MOST_NEIGHBOURS = 1000
_MOST_NAMED = 10


def _stamp(path: Path) -> list[int] | None:
    with contextlib.suppress(OSError):
        found = path.stat()
        return [found.st_size, found.st_mtime_ns]
    return None


def _names(folder: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return [name for name in os.listdir(folder) if name not in _PRIVATE]
    return []


def _leads_to(link: Path, target: Path) -> bool:
    return os.path.islink(link) and os.readlink(link) == str(target)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


@dataclass(frozen=True)
class Snapshot:
    # PROJECT/.hpcdeploy/snapshots/NAME
    folder: Path
    commit: str | None
    # Below the project, each with the size and time that both it and its copy had.
    files: dict[str, list[int]]

    @classmethod
    def at(cls, folder: str) -> Snapshot:
        path = Path(folder, "snapshot.json")
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise newer_format("The snapshot", stored["format"], str(path))
            return cls(path.parent, stored["commit"], stored["files"])
        except (OSError, ValueError, KeyError, TypeError):
            message = f"The snapshot {folder} is gone or damaged."
            raise BadInput(Problem("no-snapshot", message, "Start a new job or study.")) from None

    @property
    def project(self) -> Path:
        return self.folder.parents[2]

    @property
    def code(self) -> Path:
        return self.folder / "code" / self.project.name

    @property
    def _started(self) -> Path:
        """There from a job's start until its results are moved. Its time is that of the start."""
        return self.folder / "started"

    @cached_property
    def _folders(self) -> set[str]:
        return folders_of(self.files)

    def _pairs(self) -> Iterator[tuple[str, Path, Path]]:
        """Each folder of the copy, and the user's. The one above is there for `../data`."""
        yield "..", self.code.parent, self.project.parent
        for folder in sorted(self._folders):
            yield folder, self.code / folder, self.project / folder

    def save(self) -> None:
        new = self.folder / "snapshot.json.new"
        new.write_text(json.dumps({"format": FORMAT, "commit": self.commit, "files": self.files}))
        new.replace(self.folder / "snapshot.json")

    def counterpart(self, path: str) -> str:
        """Of a full path. It stays as it is unless it was copied."""
        relative = (
            os.path.relpath(os.path.realpath(path), self.project) if path[:1] == "/" else ".."
        )
        if relative == "." or relative in self.files or relative in self._folders:
            return str(self.code / relative)
        return path

    def argument(self, word: str) -> str:
        flag, sign, path = word.rpartition("=")
        return f"{flag}{sign}{self.counterpart(path)}" if os.path.isfile(path) else word

    def link_inputs(self) -> None:
        """At each start, since data and checkpoints may have come or gone since the last."""
        with contextlib.suppress(OSError):
            self._started.touch(exist_ok=False)
        for folder, copy, own in self._pairs():
            for name in _names(copy):
                if _leads_to(copy / name, own / name) and not os.path.exists(own / name):
                    (copy / name).unlink(missing_ok=True)
            names = _names(own)
            if folder == ".." and len(names) > _MOST_NEIGHBOURS:
                continue
            for name in set(names) - set(_names(copy)):
                is_newer_code = folder != ".." and is_code(name)
                if not is_newer_code and not _leads_to(own / name, copy / name):
                    # The user's own link may lead to code.
                    target = str(own / name)
                    if os.path.islink(target):
                        target = self.counterpart(target)
                    with contextlib.suppress(FileExistsError):
                        (copy / name).symlink_to(target)

    def _results(self) -> Iterator[tuple[Path, Path, list[int] | None]]:
        """What the job has written, its place in the project, and its stamp if it was copied."""
        for folder, copy, own in self._pairs():
            for name in _names(copy):
                path = os.path.join(folder, name)
                if copy / name == self.code or path in self._folders or name.startswith(".nfs"):
                    continue
                if os.path.islink(copy / name) and self._is_input(copy / name, own / name):
                    continue
                copied = self.files.get(path)
                if not copied or copied != _stamp(copy / name):
                    yield copy / name, own / name, copied

    def _is_input(self, link: Path, place: Path) -> bool:
        """As against a link that the job made, such as one to its latest checkpoint."""
        return _leads_to(link, place) or os.readlink(link) == self.counterpart(str(place))

    def show_results(self, shown: set[tuple[Path, Path]]) -> None:
        """By links, since what a running job writes to cannot be moved without a gap."""
        for made, place in list(shown):
            if not os.path.lexists(made):
                shown.remove((made, place))
                if _leads_to(place, made):
                    place.unlink(missing_ok=True)
        for made, place, _ in self._results():
            with contextlib.suppress(OSError):
                place.symlink_to(made)
                shown.add((made, place))

    def return_results(self) -> list[Path]:
        """Gives the files that stay in the snapshot, since the project has a newer one."""
        results = list(self._results())
        for made, place, _ in results:
            _fetch_if_renamed(made, place.parent)
        left = []
        for made, place, copied in results:
            if copied:
                if _stamp(place) == copied:
                    shutil.copy2(made, place)
                    self.files[str(made.relative_to(self.code))] = _stamp(made) or []
                    self.save()
                elif _stamp(place) != _stamp(made):
                    left.append(made)
                continue
            if _leads_to(place, made):
                place.unlink()
            left += self._move(made, place)
            with contextlib.suppress(FileExistsError):
                made.symlink_to(place)
        self._started.unlink(missing_ok=True)
        return left

    def _move(self, made: Path, place: Path) -> list[Path]:
        """As if the job had written there: folders are merged, and the later file wins."""
        with contextlib.suppress(OSError):
            if _is_folder(made) and place.is_dir():
                names = os.listdir(made)
                left = [one for name in names for one in self._move(made / name, place / name)]
                with contextlib.suppress(OSError):
                    made.rmdir()
                return left
            if not os.path.lexists(place) or (
                not place.is_dir() and place.lstat().st_mtime_ns <= made.lstat().st_mtime_ns
            ):
                kept = self._keep(made, place)
                shutil.move(made, place)
                return kept
        return [made]

    def _keep(self, made: Path, place: Path) -> list[Path]:
        """Saves what was written to `place` while the job ran, such as another job's rows."""
        started, found = _stamp(self._started), _stamp(place)
        if not started or not found or found[1] < started[1] or place.is_symlink():
            return []
        if made.is_file() and filecmp.cmp(made, place, shallow=False):
            return []
        kept = Path(tempfile.mkdtemp(prefix="replaced-", dir=self.folder), place.name)
        shutil.move(place, kept)
        return [kept]


def _fetch_if_renamed(link: Path, folder: Path) -> None:
    """A job that keeps `last.pt` as `previous.pt` has renamed only our link to it."""
    with contextlib.suppress(OSError):
        target = Path(os.readlink(link))
        if target.parent == folder and not _leads_to(link.with_name(target.name), target):
            os.replace(target, link)


def project_root() -> Path:
    top = os.fsdecode(git(Path.cwd(), "rev-parse", "--show-toplevel") or b"").removesuffix("\n")
    # A repository of dotfiles is no project.
    if top and Path(top) != Path.home().resolve():
        return Path(top)
    return project_folder("pyproject.toml", "pixi.toml") or Path.cwd()


def take(name: str, command: Sequence[str]) -> Snapshot:
    root = project_root()
    paths = (word.rpartition("=")[2] for word in command)
    named = [os.path.relpath(path, root) for path in paths if os.path.isfile(path)]
    # With a name in the working folder, which is copied even if git ignores it.
    files = code_files(root, [*named, os.path.relpath("_", root)])
    if not files:
        message = f"There is no code to copy in {root}."
        raise BadInput(Problem("usage", message, "Submit from your project's folder."))
    parent = root / _HOME / "snapshots"
    parent.mkdir(parents=True, exist_ok=True)
    (root / _HOME / ".gitignore").write_text("*\n")
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-", dir=parent))
    effects.changing(partial(shutil.rmtree, folder))
    commit = (git(root, "rev-parse", "--verify", "HEAD") or b"").decode().strip() or None
    snapshot = Snapshot(folder, commit, {})
    try:
        _fill(snapshot, files)
    except BaseException:
        shutil.rmtree(folder)
        raise
    return snapshot


def _fill(snapshot: Snapshot, files: Sequence[str]) -> None:
    root = snapshot.project
    for folder in folders_of(files):
        (snapshot.code / folder).mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy2(root / file, snapshot.code / file)
        snapshot.files[file] = _stamp(snapshot.code / file) or []
    if snapshot.commit:
        plain = ("--no-ext-diff", "--no-color", "--submodule=diff")
        diff = git(root, "-c", "core.bigFileThreshold=1m", "diff", *plain, "HEAD")
        (snapshot.folder / "changes.diff").write_bytes(diff or b"")
    snapshot.save()


def left_behind(left: Sequence[Path]) -> str:
    named = "".join(f"\n    {path}" for path in left[:_MOST_NAMED])
    more = f"\n    and {len(left) - _MOST_NAMED} more" if left[_MOST_NAMED:] else ""
    return f"Your folder has newer files than these in the snapshot, or is read-only:{named}{more}"


def _locked(file: IO[str], how: int) -> bool:
    """False too where there are no locks, as on some mounts of Lustre."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, how)
        return True
    return False


def _return_results(folder: Path) -> list[Path]:
    # Read anew, since another trial may have returned a file that was copied.
    return Snapshot.at(str(folder)).return_results()


def close(folder: Path) -> list[Path]:
    """After a sweep's job. Moves what killed trials left, and gives all files that stay."""
    with (folder / _IN_USE).open("a+") as lock:
        _locked(lock, fcntl.LOCK_EX)
        return sorted({*_return_results(folder), *folder.glob("replaced-*/*")})


def _run(snapshot: Snapshot, command: Sequence[str]) -> int:
    snapshot.link_inputs()
    child = subprocess.Popen(command)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: child.send_signal(number))
    shown: set[tuple[Path, Path]] = set()
    while child.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_SHOW_SECONDS)
        with contextlib.suppress(OSError):
            snapshot.show_results(shown)
    return exit_code(child.returncode)


def run_in(snapshot: Snapshot, command: Sequence[str], is_alone: bool) -> int:
    """Runs what starts a job's ranks, and moves their results.

    Trials share a snapshot, and the last to leave it moves the results of all. So none are left
    there if `sweep` itself is gone.
    """
    with (snapshot.folder / _IN_USE).open("a+") as lock:
        if not is_alone:
            _locked(lock, fcntl.LOCK_SH)
        code = _run(snapshot, command)
        is_last = is_alone or (
            _locked(lock, fcntl.LOCK_UN) and _locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        )
        if is_last and (left := _return_results(snapshot.folder)):
            print(f"hpcdeploy: {left_behind(left)}", file=sys.stderr)
    return code
