"""Solves one platform, and lets conda's side and pip's give way to each other.

conda goes first. If pip's requests then fail or fall far behind, Python and the packages that
nobody asked for are moved. What links against a framework is taken from the framework's side.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version
from rattler import MatchSpec

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.envs import audit, releases, tags, uv
from hpcdeploy.envs.conda import Choice, CondaSolver, Terms
from hpcdeploy.envs.lockfile import Adjustments, Lock, Locked
from hpcdeploy.envs.readers.double_pins import pypi_name
from hpcdeploy.envs.readers.requirements import conda_versions
from hpcdeploy.envs.request import Request, Target, package_name
from hpcdeploy.envs.wheels import PipSolver, Resolution, provided
from hpcdeploy.state.progress import Progress

_OLDER_PYTHONS = 4
_ON_CONDA = {"torch": "pytorch"}
_NOTHING = Resolution([], 0, {})


@dataclass(frozen=True)
class Solution:
    conda: list[Locked]
    wheels: list[Locked]
    installer: list[Locked]
    size: int
    adjustments: Adjustments
    warnings: list[Problem]


@dataclass(frozen=True)
class _Attempt:
    choice: Choice
    conda: list[Locked]
    # uv's reasons if there is none.
    resolution: Resolution | str


class Sides:
    def __init__(
        self,
        request: Request,
        target: Target,
        keep: Lock | None,
        folder: Path,
        like: Solution | None,
        progress: Progress,
    ) -> None:
        """`like` is what the hosts' platform got. A further platform follows it where it can."""
        self._request = request
        self._target = target
        self._progress = progress
        self._like = {entry.name: entry.version for entry in like.conda} if like else {}
        pip_like = provided(like.conda) | {e.name: e.version for e in like.wheels} if like else {}
        self._conda = CondaSolver(request, target, keep)
        self._pip = PipSolver(request, target, keep, folder, pip_like)
        self._replaced: dict[str, str | None] = {}

    def solve(self) -> Solution:
        terms = self._conda.terms()
        if self._target.is_further:
            terms = self._following(self._without_what_it_lacks(terms))
        attempt = self._best(terms)
        tried = {terms}
        while isinstance(attempt.resolution, Resolution):
            constraints = list(self._pip.constraints)
            terms = self._corrected(terms, attempt.choice, attempt.resolution)
            if terms in tried and constraints == self._pip.constraints:
                break
            tried.add(terms)
            attempt = self._best(terms)
        return self._finished(attempt)

    def _finished(self, attempt: _Attempt) -> Solution:
        choice, conda, resolution = attempt.choice, attempt.conda, attempt.resolution
        python, fixed = tags.python_of(conda), provided(conda)
        if problems := list(self._pip.refusals(python, fixed)):
            raise BadInput(*problems)
        if isinstance(resolution, str):
            raise self._pip.failure(resolution)
        wheels = resolution.entries
        if faults := [
            *audit.faults(self._target, conda, wheels),
            *self._other_cuda(attempt, wheels),
        ]:
            problem = self._request.origin.problem
            raise BadInput(*(problem("audit", f"As solved, {f.what}.", f.remedy) for f in faults))
        companions = audit.companions(choice.records, bool(choice.family))
        adjustments = Adjustments(
            added=tuple(
                s for s in choice.terms.specs if s not in (*self._target.specs, *companions)
            ),
            replaced=self._replaced,
            revisions=resolution.revisions,
            glibc=self._target.glibc if any(entry.is_source for entry in wheels) else None,
        )
        warnings = [*self._conda.warnings(choice), *self._left_out()]
        warnings += self._pip.warnings(resolution, python, fixed) if wheels else ()
        installer = self._conda.installer() if self._target.has_hosts else []
        size = resolution.size + sum(record.size or 0 for record in choice.records.values())
        return Solution(conda, wheels, installer, size, adjustments, warnings)

    def _best(self, terms: Terms) -> _Attempt:
        if not (choice := self._conda.best(terms)):
            raise BadInput(self._conda.conflict(terms))
        best = self._with_pip(choice)
        if self._shortfall(best)[:2] != (False, 0):
            best = min(best, self._giving_way(best), key=self._shortfall)
        for python in self._older_pythons(choice):
            if self._shortfall(best) == (False, 0, 0):
                break
            older = self._conda.best(terms.bound(f"python {python}.*"))
            if older and len(self._conda.behind(older)) <= len(self._conda.behind(choice)):
                attempt = self._with_pip(older)
                if self._shortfall(attempt)[:2] != (False, 0):
                    attempt = min(attempt, self._giving_way(attempt), key=self._shortfall)
                is_settled = self._shortfall(attempt) == self._shortfall(best) < (False, 1)
                best = min(best, attempt, key=self._shortfall)
                if is_settled:
                    # Its sources have no wheel for an older Python either.
                    break
        return best

    def _older_pythons(self, choice: Choice) -> Iterator[str]:
        """A lock that still holds keeps its Python."""
        if "python" in choice.records and (self._request.pip.requirements or self._pip.lines):
            own = releases.numbers(choice.records["python"].version)
            allowed = {
                releases.numbers(r.version) for r in self._conda.candidates(choice, "python")
            }
            older = sorted((version for version in allowed if version < own), reverse=True)
            yield from (f"{major}.{minor}" for major, minor in older[:_OLDER_PYTHONS])

    def _with_pip(self, choice: Choice) -> _Attempt:
        conda = self._conda.entries(choice.records)
        if not self._request.pip.requirements and not self._pip.lines:
            return _Attempt(choice, conda, _NOTHING)
        return _Attempt(choice, conda, self._resolved(conda, provided(conda)))

    def _resolved(
        self, conda: list[Locked], fixed: Mapping[str, str], liked: Mapping[str, str] | None = None
    ) -> Resolution | str:
        try:
            return self._pip.resolve(tags.python_of(conda), fixed, liked)
        except uv.Unresolved as error:
            said = str(error)
        # A setup.py may import the framework just to say what it needs.
        unread = re.search(r"(?s)Failed to build `([\w.-]+).*No module named '(torch|numpy)'", said)
        names = self._pip.in_environment[1] if self._pip.in_environment else []
        if not unread or unread[1] in names or unread[2] not in provided(conda):
            return said
        from hpcdeploy.envs import building

        python = building.interpreter(self._conda.installer(), conda, self._request, self._progress)
        self._pip.in_environment = python, [*names, unread[1]]
        return self._resolved(conda, fixed, liked)

    def _shortfall(self, attempt: _Attempt) -> tuple[bool, int, int]:
        """Whether pip fails, how many requests are far behind, and how many releases need a build."""
        if isinstance(attempt.resolution, str):
            return True, 0, 0
        entries = attempt.resolution.entries
        builds = [e for e in entries if e.is_source and e.url.startswith("http")]
        behind = self._pip.behind(attempt.resolution) if entries else {}
        return False, len(behind), 0 if attempt.choice.pinned else len(builds)

    def _giving_way(self, attempt: _Attempt) -> _Attempt:
        """With conda's unrequested packages moved to where pip would have them."""
        choice, conda = attempt.choice, attempt.conda
        asked = {*map(package_name, choice.terms.specs), *audit.FRAMEWORKS}
        named = {line.name for line in self._request.pip.requirements}
        # A recipe's packages are there for the framework's sake, in whatever version.
        asked -= {
            package_name(s) for s in choice.terms.specs if self._request.is_from_recipe(s)
        } - {*audit.FRAMEWORKS}
        loose = [
            entry
            for entry in conda
            if entry.name not in asked
            or pypi_name(entry.name) in named - {*audit.FRAMEWORKS.values()}
        ]
        liked = provided(loose)
        fixed = {name: version for name, version in provided(conda).items() if name not in liked}
        if isinstance(ideal := self._resolved(conda, fixed, liked), str):
            return attempt
        bounds = []
        for entry in loose:
            now, wanted = liked.get(name := pypi_name(entry.name)), ideal.versions.get(name)
            if now and wanted and Version(wanted) != Version(now):
                bounds.append(
                    f"{entry.name} {'<=' if Version(wanted) < Version(now) else '>='}{wanted}"
                )
        python = f"python {releases.minor(tags.python_of(conda))}.*"
        moved = self._conda.best(choice.terms.bound(*bounds, python)) if bounds else None
        return self._with_pip(moved) if moved else attempt

    def _corrected(self, terms: Terms, choice: Choice, resolution: Resolution) -> Terms:
        """Mends what would install, and then not load."""
        wheels, pip = resolution.entries, self._request.pip
        by_url = {line.name for line in pip.requirements if line.url}
        if linked := sorted(audit.built_against(choice.records, wheels).keys() - by_url):
            added = replace(terms, specs=(*terms.specs, *map(self._conda_spec, linked)))
            if not self._conda.is_solvable(added):
                message = (
                    f"PyPI's {', '.join(linked)} cannot be loaded beside conda's framework, "
                    "and the channels have none that goes with it."
                )
                remedy = "Take the framework from `pip` too, with no `recipe`."
                raise BadInput(self._request.origin.problem("unsolvable", message, remedy))
            return added
        families = audit.wheel_families(wheels) if self._target.has_hosts else set()
        allowed = [family for family in self._target.cuda_families if family in families]
        if families and not self._target.cuda_families and pip.from_project:
            # PyPI's torch for Linux is a CUDA build.
            needed = [name for name in _ON_CONDA if name in resolution.versions]
            return replace(terms, specs=(*terms.specs, *map(self._conda_spec, needed)))
        if allowed and choice.family not in families:
            same = replace(terms, families=(allowed[0],))
            return same if self._conda.is_solvable(same) else terms
        if families and self._target.cuda_families and not allowed:
            against = (text for family in families for text in audit.without_family(family))
            before, python = (
                list(self._pip.constraints),
                releases.minor(choice.records["python"].version),
            )
            self._pip.constraints = list(dict.fromkeys([*before, *against]))
            try:
                if self._pip.constraints != before:
                    self._pip.resolve(python, provided(self._conda.entries(choice.records)))
            except uv.Unresolved:
                # The audit then says what is wrong, in fewer words than uv.
                self._pip.constraints = before
        return terms

    def _conda_spec(self, name: str) -> str:
        lines = [line for line in self._request.pip.requirements if line.name == name]
        versions = conda_versions(lines[0].parsed.specifier) if lines else ""
        return f"{_ON_CONDA.get(name, name)} {versions}".strip()

    def _other_cuda(self, attempt: _Attempt, wheels: list[Locked]) -> Iterator[audit.Fault]:
        families, own = audit.wheel_families(wheels), attempt.choice.family
        if own and families and own not in families:
            what = (
                f"pip would bring wheels for CUDA {min(families)}, "
                f"and the environment is for CUDA {own}"
            )
            yield audit.Fault(what, f"Choose their release for CUDA {own}, or set `cuda`.")

    def _without_what_it_lacks(self, terms: Terms) -> Terms:
        """What the channels lack for a further platform comes from PyPI, unless a recipe asked."""
        if self._conda.is_solvable(terms):
            return terms
        specs: list[str] = []
        for spec in sorted(
            terms.specs, key=lambda spec: package_name(spec) not in ("python", "pip")
        ):
            name = package_name(spec)
            if name == "python" or self._conda.is_solvable(replace(terms, specs=(*specs, spec))):
                specs.append(spec)
            elif self._request.is_from_recipe(spec) and name not in audit.FRAMEWORKS:
                self._replaced[spec] = None
            else:
                self._replaced[spec] = line = pypi_name(name) + _pip_versions(spec)
                self._pip.lines.append(line)
        needed = [name for name in ("python", "pip") if name not in map(package_name, specs)]
        return replace(terms, specs=(*specs, *(needed if self._pip.lines else ())))

    def _following(self, terms: Terms) -> Terms:
        """With the versions of the hosts, as far as the platform has them."""
        for name in dict.fromkeys(["python", *map(package_name, terms.specs)]):
            if version := self._like.get(name):
                exact = f"{releases.minor(version)}.*" if name == "python" else f"=={version}"
                if self._conda.is_solvable(same := terms.bound(f"{name} {exact}")):
                    terms = same
        return terms

    def _left_out(self) -> Iterator[Problem]:
        if names := [package_name(spec) for spec, line in self._replaced.items() if not line]:
            message = (
                f"{self._target.platform} goes without {', '.join(names)}, "
                "which the channels lack there."
            )
            problem = self._request.origin.problem("left-out", message, "Do not import that there.")
            yield problem._replace(severity="warning")


def _pip_versions(spec: str) -> str:
    """A conda spec's versions as pip writes them, where that is simple."""
    given = str(MatchSpec(spec).version or "*")
    if given == "*" or "|" in given:
        return ""
    return ",".join(part if part[0] in "<>=!~" else f"=={part}" for part in given.split(","))
