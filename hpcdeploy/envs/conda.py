"""Solves for conda's packages as a person means it: with the newest releases of what was asked for.

Left to itself, a solver gives up any release of a framework for a newer Python, or for a library
that nobody asked for. So its answer is only the start. Each package that matters and is behind is
given a lower bound, in the order of how much it matters, and keeps the bound if a solution is left.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import rattler
from rattler import MatchSpec, RepoDataRecord, Version
from rattler.exceptions import GatewayError, InvalidChannelError, SolverError

from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.envs import audit, cache, conflict, kernels, releases
from hpcdeploy.envs.lockfile import INSTALLER, Hashes, Lock, Locked
from hpcdeploy.envs.request import Request, Target, package_name

Records = dict[str, RepoDataRecord]
# Their versions follow from the others: Python gives way, and CUDA's parts go with its version.
_FOLLOWERS = re.compile(r"python|pip|cuda.*|libcu.*|cudnn|nccl")
_FRAMEWORKS = ("pytorch", "tensorflow", "jaxlib")


@dataclass(frozen=True)
class Terms:
    """What one solve is asked."""

    specs: tuple[str, ...]
    # Constraints, which bind a package only if something brings it.
    bounds: tuple[str, ...]
    # CUDA's major versions to try, in order. None stands for the CPU.
    families: tuple[int | None, ...]

    def bound(self, *bounds: str) -> "Terms":
        return replace(self, bounds=(*self.bounds, *bounds))


@dataclass(frozen=True)
class Choice:
    terms: Terms
    family: int | None
    records: Records
    # The lower bounds that keep packages new, by name.
    floors: dict[str, str]
    # Whether the packages of the earlier lock were forbidden to move.
    pinned: bool

    def same_python(self) -> Terms:
        return self.terms.bound(f"python {releases.minor(self.records['python'].version)}.*")

    def bringing(self, name: str) -> list[str]:
        """The specs that lead to this package."""
        needing = {name}
        while more := {
            other
            for other, record in self.records.items()
            if other not in needing and not needing.isdisjoint(map(package_name, record.depends))
        }:
            needing |= more
        return [spec for spec in self.terms.specs if package_name(spec) in needing]


def gateway() -> rattler.Gateway:
    """It reads each channel's index once, for all the solves that share it."""
    return rattler.Gateway.from_config(cache.settings(), cache.folder() / "repodata")


class CondaSolver:
    def __init__(
        self, request: Request, target: Target, keep: Lock | None, channels: rattler.Gateway
    ) -> None:
        self._request, self._target, self._keep = request, target, keep
        self._gateway = channels
        self._platforms = [rattler.Subdir(target.platform), rattler.Subdir("noarch")]
        self._rules = audit.constraints(target) | kernels.conda_rules(target)
        self._known: dict[str, list[RepoDataRecord]] = {}
        self._solved: dict[object, Records | str] = {}
        self._kept = self._kept_records("main")

    def terms(self) -> Terms:
        cuda = self._kept.get("cuda-version")
        before = releases.numbers(cuda.version)[0] if cuda else None
        families = sorted(self._target.cuda_families, key=lambda family: family != before)
        return Terms(self._target.specs, (), tuple(families) or (None,))

    def best(self, terms: Terms) -> Choice | None:
        """With the first CUDA that leaves no framework far behind."""
        unmoved = self._first(terms, terms.families[0], pinned=True) if self._kept else None
        if unmoved and not self.behind(unmoved := self._raised(unmoved)):
            return unmoved
        choices = [unmoved] if unmoved else []
        for family in terms.families:
            if choice := self._first(terms, family, pinned=False):
                choices.append(choice := self._raised(choice))
                if self.behind(choice).keys().isdisjoint(_FRAMEWORKS):
                    break
        return min(choices, key=self._shortfall, default=None)

    def is_solvable(self, terms: Terms) -> bool:
        return not self._why_not(terms, terms.specs, [*self._rules, *terms.bounds])

    def conflict(self, terms: Terms) -> Problem:
        return conflict.explain(
            self._request,
            self._target,
            terms.specs,
            self._rules,
            lambda specs, constraints: self._why_not(terms, specs, constraints),
            self._needs,
            lambda specs, family: not isinstance(self._attempt(specs, (), family, False), str),
        )

    def _needs(self, spec: str) -> list[str]:
        builds = filter(MatchSpec(spec).matches, self.releases(package_name(spec)))
        newest = max(builds, key=lambda build: (build.version, build.build_number), default=None)
        return list(newest.depends) if newest else []

    def installer(self) -> list[Locked]:
        kept = self._kept_records(INSTALLER).values()
        # Hosts unpack it with Python's standard library, which cannot read .conda files.
        only_bz2 = rattler.PackageFormatSelection.ONLY_TAR_BZ2
        found = self._solve(["micromamba >=2"], [], None, list(kept), [], only_bz2)
        if isinstance(found, str):
            channels = ", ".join(self._request.channels)
            message = f"None of its channels has micromamba 2, which installs it: {channels}."
            raise BadInput(
                self._request.origin.problem("unsolvable", message, "Add conda-forge, last.")
            )
        return self.entries(found, INSTALLER)

    def entries(self, records: Records, category: str = "main") -> list[Locked]:
        return [self._entry(records[name], category) for name in sorted(records)]

    def behind(self, choice: Choice) -> dict[str, Version]:
        """The frameworks and requests that are far behind, each with its newest version."""
        goals = {name: self._goal(choice, name) for name in self._wanted(choice)}
        return {
            name: goal
            for name, goal in goals.items()
            if releases.far_behind(choice.records[name].version, goal)
        }

    def warnings(self, choice: Choice) -> Iterator[Problem]:
        """For each package that is far behind, what holds it back."""
        laggards = self.behind(choice)
        for name in self._uncapped_dependencies(choice):
            goal, version = self._goal(choice, name), choice.records[name].version
            if releases.numbers(version)[0] < releases.numbers(goal)[0]:
                laggards[name] = goal
        for name, goal in laggards.items():
            own = [spec for spec in choice.terms.specs if package_name(spec) == name]
            origin = self._request.origins.get(own[-1]) if own else None
            cause, remedy = self._holder(choice, name, own)
            message = (
                f"{name} is locked at {choice.records[name].version} for {self._target.platform}, "
                f"and the channel has {goal}. {cause}"
            )
            yield (origin or self._request.origin).warning("behind", message, remedy)

    def releases(self, *names: str) -> list[RepoDataRecord]:
        """All that the channels have of these packages."""
        if missing := [name for name in names if name not in self._known]:
            query = self._gateway.query(
                list(self._request.channels), self._platforms, missing, recursive=False
            )
            try:
                found = cache.wait(query)
            except (GatewayError, InvalidChannelError) as error:
                raise self._unreadable(error) from None
            self._known |= {name: [] for name in missing}
            for record in (record for records in found for record in records):
                self._known[record.name.normalized].append(record)
        return [record for name in names for record in self._known[name]]

    def candidates(self, choice: Choice, name: str) -> list[RepoDataRecord]:
        """The final releases of a chosen package that its own specs allow, and the chosen one."""
        chosen = choice.records[name]
        texts = (*choice.terms.specs, *self._rules)
        own = [MatchSpec(text) for text in texts if package_name(text) == name]
        channel = chosen.channel
        return [chosen] + [
            record
            for record in self.releases(name)
            if record.channel == channel
            and all(spec.matches(record) for spec in own)
            and not re.search("a|b|rc|dev", str(record.version))
        ]

    def _first(self, terms: Terms, family: int | None, pinned: bool) -> Choice | None:
        choice = self._with(Choice(terms, family, {}, {}, pinned), {})
        if not choice:
            return None
        needed = audit.companions(choice.records, bool(family))
        if lacking := [name for name in needed if name not in choice.records]:
            return self._first(replace(terms, specs=(*terms.specs, *lacking)), family, pinned)
        return choice

    def _raised(self, choice: Choice) -> Choice:
        """First no package is left far behind for another's last release. Then each goes on up."""
        self.releases(*self._wanted(choice))
        for name in self._wanted(choice):
            choice = self._caught_up(choice, name)
        for name in self._uncapped_dependencies(choice):
            choice = self._caught_up(choice, name)
        for name in self._wanted(choice):
            choice = self._highest(choice, name)
        return choice

    def _caught_up(self, choice: Choice, name: str) -> Choice:
        if name not in choice.records:
            return choice
        floor = self._recent(choice, name)
        if choice.records[name].version >= floor:
            return replace(choice, floors=choice.floors | {name: f"{name} >={floor}"})
        return self._with(choice, {name: f"{name} >={floor}"}) or self._highest(choice, name)

    def _highest(self, choice: Choice, name: str) -> Choice:
        while name in choice.records:
            version = choice.records[name].version
            choice = replace(choice, floors=choice.floors | {name: f"{name} >={version}"})
            if version >= self._goal(choice, name):
                break
            if not (higher := self._with(choice, {name: f"{name} >{version}"})):
                break
            choice = higher
        return choice

    def _with(self, choice: Choice, floors: dict[str, str]) -> Choice | None:
        floors = choice.floors | floors
        constraints = [*self._rules, *choice.terms.bounds, *floors.values()]
        found = self._attempt(choice.terms.specs, constraints, choice.family, choice.pinned)
        return None if isinstance(found, str) else replace(choice, records=found, floors=floors)

    def _wanted(self, choice: Choice) -> list[str]:
        """The packages whose versions matter, the most important first."""
        specs = sorted(choice.terms.specs, key=self._request.is_from_recipe)
        names = dict.fromkeys([*_FRAMEWORKS, *map(package_name, specs)])
        return [name for name in names if name in choice.records and not _FOLLOWERS.fullmatch(name)]

    def _uncapped_dependencies(self, choice: Choice) -> list[str]:
        """The requests' own Python dependencies that are far behind, though nothing says so."""
        wanted, records = self._wanted(choice), choice.records
        needed = {package_name(spec) for name in wanted for spec in records[name].depends}
        names = [
            name
            for name in sorted(needed.intersection(records).difference(wanted))
            if "python" in map(package_name, records[name].depends)
            and not _FOLLOWERS.fullmatch(name)
        ]
        self.releases(*names)
        found = []
        for name in names:
            if records[name].version >= (floor := self._recent(choice, name)):
                continue
            caps = [
                MatchSpec(spec)
                for record in records.values()
                for spec in (*record.depends, *record.constrains)
                if spec.partition(" ")[0] == name
            ]
            recent = [record for record in self.candidates(choice, name) if record.version >= floor]
            if any(all(cap.matches(record) for cap in caps) for record in recent):
                found.append(name)
        return found

    def _goal(self, choice: Choice, name: str) -> Version:
        """The newest version, or that of the earlier lock, which stays until `--update`."""
        versions = [record.version for record in self.candidates(choice, name)]
        kept = self._kept.get(name)
        return kept.version if kept and kept.version in versions else max(versions)

    def _recent(self, choice: Choice, name: str) -> Version:
        """The oldest version that is not far behind the goal."""
        goal = self._goal(choice, name)
        if name in self._kept and self._kept[name].version == goal:
            return goal
        versions = (record.version for record in self.candidates(choice, name))
        return min(version for version in versions if not releases.far_behind(version, goal))

    def _shortfall(self, choice: Choice) -> tuple[list[tuple[int, int]], int]:
        behind = self.behind(choice)
        frameworks = [choice.records[name].version for name in behind if name in _FRAMEWORKS]
        return [(-major, -minor) for major, minor in map(releases.numbers, frameworks)], len(behind)

    def _holder(self, choice: Choice, name: str, own: list[str]) -> tuple[str, str]:
        """Why there is no recent version of a package, and what to do about it."""
        recent = [*own, f"{name} >={self._recent(choice, name)}"]
        labels = {spec: self._request.label(spec) for spec in choice.terms.specs if spec not in own}
        labels |= {bound: f"pip's or another platform's {bound!r}" for bound in choice.terms.bounds}
        labels |= {
            floor: f"{other} {choice.records[other].version}"
            for other, floor in choice.floors.items()
            if other != name and other in choice.records
        }

        def fails(items: Sequence[str]) -> str | None:
            specs = [item for item in items if item in choice.terms.specs]
            bounds = [item for item in items if item not in specs]
            return self._why_not(choice.terms, [*recent, *specs], [*self._rules, *bounds])

        # What was asked for explains more than the bounds that follow from it.
        holders, said = conflict.fewest([s for s in labels if s in choice.terms.specs], fails)
        if not said:
            holders, said = conflict.fewest(list(labels), fails)
        accept = (
            "To accept this version, pin it: "
            f"{name}={releases.minor(choice.records[name].version)}."
        )
        if not said:
            return "A newer one needs another CUDA, or moves locked packages.", accept
        if not holders:
            return f"No newer one can be installed on these hosts:\n{said}", accept
        # A package that has to be new is also one that was asked for.
        by_name = {package_name(holder): labels[holder] for holder in holders}
        cause = f"It is held back by {' and '.join(by_name.values())}."
        return cause, f"Take that from `pip`, or give it an environment of its own. {accept}"

    def _why_not(
        self, terms: Terms, specs: Sequence[str], constraints: Sequence[str]
    ) -> str | None:
        reasons = []
        for family in terms.families:
            found = self._attempt(specs, constraints, family, pinned=False)
            if not isinstance(found, str):
                return None
            reasons.append(f"With CUDA {family}:\n{found}" if family else found)
        return "\n".join(reasons)

    def _attempt(
        self, specs: Sequence[str], constraints: Sequence[str], family: int | None, pinned: bool
    ) -> Records | str:
        key = (tuple(specs), frozenset(constraints), family, pinned)
        if key not in self._solved:
            kept = list(self._kept.values())
            self._solved[key] = self._solve(
                specs, constraints, family, kept, kept if pinned else []
            )
        return self._solved[key]

    def _solve(
        self,
        specs: Iterable[str],
        constraints: Iterable[str],
        family: int | None,
        preferred: list[RepoDataRecord],
        pinned: list[RepoDataRecord],
        formats: rattler.PackageFormatSelection | None = None,
    ) -> Records | str:
        """The packages, or the solver's reasons why there are none."""
        cuda = [f"cuda-version {family}.*"] if family else []
        solving = rattler.solve(
            self._request.channels,
            [MatchSpec(spec) for spec in (*cuda, *specs)],
            constraints=[MatchSpec(constraint) for constraint in constraints],
            gateway=self._gateway,
            platforms=self._platforms,
            virtual_packages=self._target.virtual_packages(family),
            locked_packages=preferred,
            pinned_packages=pinned,
            package_format_selection=formats,
        )
        try:
            return {record.name.normalized: record for record in cache.wait(solving)}
        except SolverError as error:
            return cache.without_credentials(str(error)).strip()
        except (GatewayError, InvalidChannelError) as error:
            raise self._unreadable(error) from None

    def _kept_records(self, category: str) -> Records:
        entries = self._keep.packages(self._target.platform, category) if self._keep else []
        urls = {e.name: e.url for e in entries if self._target.allows_source(e.name, e.url)}
        return {
            record.name.normalized: record
            for record in self.releases(*urls)
            if urls[record.name.normalized] == record.url
        }

    def _unreadable(self, error: Exception) -> Failure:
        said = cache.without_credentials(str(error))
        message = f"Cannot read the channels of {self._request.name}: {said}."
        return Failure(Problem("channel", message, cache.NETWORK_REMEDY))

    def _entry(self, record: RepoDataRecord, category: str) -> Locked:
        if not record.sha256 or not record.md5:
            message = f"The channel gives no checksum for {record.file_name}."
            remedy = "Index the channel again, or use another."
            raise BadInput(self._request.origin.problem("unlockable", message, remedy))
        return Locked(
            name=record.name.normalized,
            version=str(record.version),
            platform=self._target.platform,
            dependencies={
                package_name(spec): re.sub(r"^[\w.-]+\s*", "", spec)
                for spec in sorted(record.depends)
            },
            url=record.url,
            hash=Hashes(md5=record.md5.hex(), sha256=record.sha256.hex()),
            category=category,
            optional=category != "main",
        )
