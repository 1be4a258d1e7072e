"""pip's side of one platform: what uv is asked, and its answer as entries of the lock."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from packaging.tags import Tag
from packaging.version import InvalidVersion, Version

from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.envs import cache, lockfile, releases, sources, tags, uv
from hpcdeploy.envs.audit import FRAMEWORKS
from hpcdeploy.envs.lockfile import Hashes, Lock, Locked
from hpcdeploy.envs.readers.double_pins import pypi_name
from hpcdeploy.envs.readers.requirements import GitPin, PipRequirement
from hpcdeploy.envs.request import Request, Target, package_name

_FROM_CONDA = "Take it from conda, under `packages`."
# Any minor release that one of these is behind gets a warning.
_WATCHED = ("torch", "tensorflow", "jax", "vllm")
_LONGEST_REASON = 1200


class Trial(NamedTuple):
    versions: dict[str, str]
    # How many releases have no wheel.
    builds: int


@dataclass(frozen=True)
class Resolution:
    entries: list[Locked]
    # In bytes, by name, as far as the index told.
    sizes: dict[str, int]
    # The branch or tag that each git commit was taken from.
    revisions: dict[str, str]

    @property
    def versions(self) -> dict[str, str]:
        return {entry.name: entry.version for entry in self.entries}


def provided(packages: Sequence[Locked]) -> dict[str, str]:
    """The versions of conda's Python packages, under PyPI's names."""
    found: dict[str, str] = {}
    for entry in packages:
        if "python" in entry.dependencies or entry.name in FRAMEWORKS:
            try:
                name = FRAMEWORKS.get(entry.name) or pypi_name(entry.name)
                found[name] = str(Version(entry.version))
            except InvalidVersion:
                continue
    return found


def has_other_hash(line: PipRequirement, wheels: Sequence[Locked]) -> bool:
    own = [f"sha256:{entry.hash.sha256}" for entry in wheels if entry.name == line.name]
    return bool(line.hashes and own and own[0] not in line.hashes)


class PipSolver:
    def __init__(
        self,
        request: Request,
        target: Target,
        keep: Lock | None,
        folder: Path,
        like: Mapping[str, str],
    ) -> None:
        """`folder` holds the lock. `like` are the versions that the hosts' platform got."""
        self._request = request
        self._target = target
        self._keep = keep
        self._folder = folder
        self._like = like
        self._pip = request.pip
        self._kept = keep.wheels(target.platform) if keep else []
        # Lines for what conda lacks, and constraints that keep out what the hosts cannot run.
        self.lines: list[str] = []
        self.constraints: list[str] = []
        # The versions of the last trial that had a solution.
        self._tried: dict[str, str] = {}
        # For source archives whose metadata needs the environment: its Python, and their names.
        self.in_environment: tuple[Path, list[str]] | None = None

    @cached_property
    def names(self) -> list[str]:
        """The releases that are asked for by name. The frameworks are last, since the rest pin them."""
        found = dict.fromkeys(r.name for r in self._pip.requirements if r.name and not r.url)
        return sorted(found, key=lambda name: name in FRAMEWORKS.values())

    def resolve(self, python: str, fixed: Mapping[str, str], floors: Sequence[str]) -> Resolution:
        """conda's `fixed` packages stay as they are. Raises uv.Unresolved."""
        question = self._question(python, fixed, floors, wheels_only=False)
        found = []
        if self._tried:
            with suppress(uv.Unresolved):
                found = uv.resolve_again(question)
        # Of a package that the trial did not choose, uv's cache may hold an old page.
        if not found or any(self._tried.get(p["name"]) != p.get("version") for p in found):
            found = uv.resolve(question)
        known = tags.ranks(self._target, python)
        chosen = [self._entry(package, known) for package in found]
        revisions = {p["name"]: p["vcs"].get("requested-revision", "") for p in found if "vcs" in p}
        sizes = {entry.name: size for entry, size in chosen}
        return Resolution([entry for entry, _ in chosen], sizes, revisions)

    def alone(self, name: str, python: str, fixed: Mapping[str, str]) -> list[Locked]:
        """One request, with what it needs."""
        lines = [line.text for line in self._pip.requirements if line.name == name]
        question = self._question(python, fixed, (), wheels_only=True)
        flags = [flag for flag in question.flags if not flag.startswith(("--extra=", "--group="))]
        found = uv.resolve(replace(question, lines=lines, flags=flags, project=None))
        known = tags.ranks(self._target, python)
        return [self._entry(package, known)[0] for package in found]

    def trial(
        self,
        python: str,
        fixed: Mapping[str, str],
        loose: Mapping[str, str],
        floors: Sequence[str],
        wheels_only: bool,
    ) -> Trial:
        """What uv would choose if conda's `loose` packages could move. Raises uv.Unresolved."""
        question = self._question(python, fixed, floors, wheels_only)
        found = uv.resolve(replace(question, offered=loose))
        known = tags.ranks(self._target, python)
        versions = {p["name"]: p["version"] for p in found if "version" in p}
        self._tried = versions
        return Trial(versions, sum(_best_file(p, known) is p.get("sdist") for p in found))

    def _question(
        self, python: str, fixed: Mapping[str, str], floors: Sequence[str], wheels_only: bool
    ) -> uv.Question:
        pip, project = self._pip, self._pip.project
        flags = [
            f"--python-version={python}",
            f"--python-platform={tags.uv_platform(self._target)}",
            *self._flags,
            *(project.flags if project else ()),
            *(self._wheels_only() if wheels_only else ()),
        ]
        pins = [
            f"{pin.name}=={pin.version}{f' ; {pin.marker}' if pin.marker else ''}"
            for pin in (project.pins if project else ())
            if pin.name not in fixed
        ]
        kept = {e.name: e.version for e in self._kept if not e.url.startswith("git+")}
        lines = [r for r in pip.requirements if not project or r.text not in project.implied]
        lines.sort(key=lambda line: line.name in FRAMEWORKS.values())
        question = uv.Question(
            [*(line.text for line in lines), *self.lines],
            flags,
            project.file if project else None,
            [*(line.text for line in pip.constraints), *pins, *self.constraints, *floors],
            fixed,
            preferred=[
                *((pin.name, pin.version) for pin in (project.either if project else ())),
                *{**self._like, **kept}.items(),
            ],
            commits=self._commits(),
        )
        if not self.in_environment:
            return question
        interpreter, names = self.in_environment
        plain = [f"--no-build-isolation-package={name}" for name in names]
        return replace(question, python=interpreter, flags=[*flags, *plain])

    def _wheels_only(self) -> list[str]:
        """But for the packages that are known to come as sources."""
        names = {name for name, release in self._newest.items() if not release.has_wheels}
        names |= {entry.name for entry in self._kept if entry.is_source}
        names |= {
            line.name
            for line in self._pip.requirements
            if line.name and line.url and not line.url.partition("#")[0].endswith(".whl")
        }
        return ["--only-binary=:all:", *(f"--no-binary={name}" for name in sorted(names))]

    @cached_property
    def _flags(self) -> list[str]:
        flags = uv.index_flags(self._pip)
        if (project := self._pip.project) and project.file:
            # For the indexes, constraints and overrides of its [tool.uv].
            flags.append(f"--project={project.file.parent}")
        for option in self._pip.options:
            if option.flag == "--pre":
                flags.append("--prerelease=allow")
            elif option.flag in ("--no-binary", "--only-binary"):
                flags += [f"{option.flag}={name}" for name in (option.value or "").split(",")]
        # uv would remember what a local wheel held before it was built again.
        local = any(r.typed for r in self._pip.requirements) or any(
            (option.value or "").startswith("/") for option in self._pip.options
        )
        return [*flags, *(f"--refresh-package={e.name}" for e in self._kept if local and e.path)]

    def _commits(self) -> list[GitPin]:
        """Those of uv.lock, and else those of the earlier lock."""
        pins = {}
        for entry in self._kept:
            if self._keep and entry.url.startswith("git+"):
                source = sources.Commit.of(entry.url)
                revision = self._keep.adjustments(self._target.platform).revisions.get(
                    entry.name, ""
                )
                pins[entry.name] = GitPin(entry.name, source.repository, revision, source.commit)
        pins |= {pin.name: pin for pin in (self._pip.project.commits if self._pip.project else ())}
        return list(pins.values())

    @cached_property
    def _newest(self) -> dict[str, uv.Release]:
        """Of the requests that the earlier lock does not settle."""
        lines = [line for line in self._pip.requirements if line.name in self.names]
        unmet = {
            line.name
            for line in lines
            if not any(
                e.name == line.name and e.version in line.parsed.specifier for e in self._kept
            )
        }
        return self._newest_of([line.text for line in lines if line.name in unmet - self._decided])

    @property
    def _decided(self) -> set[str]:
        """By the project's uv.lock or its sources."""
        if not (project := self._pip.project):
            return set()
        return {*(pin.name for pin in (*project.pins, *project.either)), *project.elsewhere}

    def _newest_of(self, lines: Sequence[str]) -> dict[str, uv.Release]:
        try:
            return uv.newest(lines, self._flags, [line.text for line in self._pip.constraints])
        except uv.Unresolved as error:
            if "No solution found" not in str(error):
                raise self.failure(str(error)) from None
            return {}

    def recent_floors(self, fixed: Mapping[str, str]) -> list[str]:
        """Constraints that keep the requests from falling far behind. A framework follows them."""
        return [
            f"{name}>={releases.recent(release.version)}"
            for name, release in self._newest.items()
            if name not in fixed
            and name not in FRAMEWORKS.values()
            and not Version(release.version).is_prerelease
        ]

    def behind(self, resolution: Resolution) -> dict[str, str]:
        """The requests that are far behind and the frameworks that are behind, each with its newest."""
        versions = resolution.versions
        named = {*(line.name for line in self._pip.requirements), *self._decided}
        unmoved = {e.name for e in self._kept if versions.get(e.name) == e.version}
        brought = [name for name in _WATCHED if name in versions.keys() - named - unmoved]
        # Requests that the earlier lock satisfied, and that had to move all the same.
        moved = {e.name for e in self._kept} - unmoved - self._decided - self._newest.keys()
        lines = [r.text for r in self._pip.requirements if r.name in moved and r.name in self.names]
        found = {}
        for name, (newest, _) in (self._newest | self._newest_of([*brought, *lines])).items():
            if name not in versions or versions[name] == self._like.get(name):
                continue
            is_behind = releases.numbers(versions[name]) < releases.numbers(newest)
            if is_behind if name in _WATCHED else releases.far_behind(versions[name], newest):
                found[name] = newest
        return found

    def why_not(
        self, name: str, newest: str, python: str, fixed: Mapping[str, str], chosen: Resolution
    ) -> str:
        """What keeps a package from its newest release, while the other requests stay."""
        floors = [f"{name}>={releases.minor(newest)}"] + [
            f"{other}>={Version(version).public}"
            for other, version in chosen.versions.items()
            if other in self.names and other != name
        ]
        question = self._question(python, fixed, floors, wheels_only=False)
        # The constraints for the hardware are ours, and would mean nothing to the reader.
        constraints = [text for text in question.constraints if text not in self.constraints]
        try:
            uv.resolve_again(replace(question, constraints=constraints))
        except uv.Unresolved as error:
            said = str(error).partition("\n")[2][:_LONGEST_REASON].strip()
            said = re.sub(r"(?m)^ *(cause: )?", "", said)
            return f"A newer one cannot be had with Python {releases.minor(python)}:\n{said}"
        return "A newer one would hold another package back."

    def refusals(self, python: str, from_conda: Mapping[str, str]) -> Iterator[Problem]:
        """pip's lines that ask for another build or version of a package than conda has chosen."""
        for line in self._pip.requirements:
            version = from_conda.get(line.name or "")
            if not version or not (wanted := tags.applying(line, self._target, python)):
                continue
            if line.url or (
                line.name in FRAMEWORKS.values() and not self._may_come_from_conda(line)
            ):
                message = f"pip's {line.name} would replace conda's {version}."
                remedy = "Remove it from `pip`, and pin it under `packages` if need be."
                yield line.place.problem("audit", message, remedy)
            elif not wanted.specifier.contains(version, prereleases=True):
                specs = [s for s in self._target.specs if pypi_name(package_name(s)) == line.name]
                cause = (
                    f"{self._request.label(specs[0])} brings" if specs else "another package needs"
                )
                message = (
                    f"pip's {line.text!r} conflicts with conda's {line.name} {version}, "
                    f"which {cause}."
                )
                remedy = "Remove it from `pip`, and pin the version that you need under conda."
                yield line.place.problem("conflict", message, remedy)

    def _may_come_from_conda(self, line: PipRequirement) -> bool:
        return self._pip.from_project or line.name in ("torchvision", "torchaudio")

    def failure(self, said: str) -> Failure:
        name = self._request.name
        if "Failed to build" in said:
            return Failure(
                Problem("build", f"A source of {name} cannot be read:\n{said[-2000:]}", _FROM_CONDA)
            )
        if "No solution found" not in said:
            message = f"Cannot read the pip packages of {name}:\n{said}"
            return Failure(Problem("index", message, cache.NETWORK_REMEDY))
        named = [
            r
            for r in self._pip.requirements
            if r.name and re.search(rf"require\b.*\b{r.name}\b", said)
        ]
        place = [*(r.place for r in (*named, *self._pip.requirements)), self._request.origin.place][
            0
        ]
        message = (
            f"The pip packages of {name} cannot be solved beside conda's, "
            f"for {self._target.platform}.\n{said}"
        )
        remedy = "Loosen it, or put the version that it needs of a conda package under `packages`."
        return BadInput(place.problem("unsolvable", message, remedy))

    def _entry(self, package: uv.Resolved, known: Mapping[Tag, int]) -> tuple[Locked, int]:
        name, size = package["name"], 0
        if vcs := package.get("vcs"):
            commit = sources.Commit(vcs["url"], vcs["commit-id"], vcs.get("subdirectory", ""))
            url, sha256 = cache.plain_url(commit.url), commit.sha256
        else:
            file = _best_file(package, known)
            url, sha256, size = (
                cache.plain_url(file.get("url", "")),
                file.get("hashes", {}).get("sha256"),
                file.get("size", 0),
            )
            url = uv.moved(re.sub("[?#].*", "", url), {to: of for of, to in uv.mirrors().items()})
            if url.startswith("file:"):
                path = Path(unquote(urlsplit(url).path))
                sha256 = sources.digest(path, self._request.ignored)
                if not any(path.is_relative_to(given) for given in self._pip.absolute):
                    url = f"file:{quote(os.path.relpath(path, self._folder), '/+!')}"
            if subdirectory := file.get("subdirectory"):
                url += f"#subdirectory={quote(subdirectory)}"
        if not sha256:
            message = f"pip's {name} has no file with a sha256 for {self._target.platform}."
            raise BadInput(self._request.origin.problem("unlockable", message, _FROM_CONDA))
        entry = Locked(
            name=name,
            version=package.get("version", "0"),
            manager="pip",
            platform=self._target.platform,
            url=url,
            hash=Hashes(sha256=sha256),
        )
        for line in self._pip.requirements:
            if has_other_hash(line, [entry]):
                message = f"{entry.file_name} has none of the hashes that are given."
                remedy = "Check the index, or add this file's hash."
                raise BadInput(line.place.problem("checksum", message, remedy))
        return lockfile.located(entry, self._folder), size


def _best_file(package: uv.Resolved, known: Mapping[Tag, int]) -> uv.Resolved:
    """The wheel that suits best, and else the source."""
    usable = []
    for file in package.get("wheels", ()):
        name = unquote(urlsplit(file["url"]).path.rpartition("/")[2])
        if (rank := tags.rank(name, known)) is not None:
            usable.append((rank, name, file))
    if usable:
        best: uv.Resolved = min(usable, key=lambda row: row[:2])[2]
        return best
    return package.get("archive") or package.get("directory") or package.get("sdist") or {}
