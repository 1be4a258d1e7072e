"""Solves one form of a request for one platform: conda's packages, then Python, then pip's.

If the wheels cannot run on the hosts, pip is kept from them and it starts again. What moved then is
what the hosts hold back.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rattler import Gateway

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.envs import audit, further, kernels, releases, tags, uv, venvs
from hpcdeploy.envs.conda import Choice, CondaSolver, Terms
from hpcdeploy.envs.kit import Kit, install_order
from hpcdeploy.envs.lockfile import Adjustments, Lock, Locked
from hpcdeploy.envs.python_choice import PythonChooser
from hpcdeploy.envs.readers.requirements import conda_versions
from hpcdeploy.envs.request import Request, package_name
from hpcdeploy.envs.wheels import PipSolver, Resolution, provided
from hpcdeploy.state.progress import Progress

_ON_CONDA = {"torch": "pytorch"}


class NeedsConda(Exception):
    """These specs bring conda's build of the framework, so its wheels cannot be used."""

    def __init__(self, specs: list[str]) -> None:
        self.specs = specs


@dataclass(frozen=True)
class Solution:
    conda: list[Locked]
    wheels: list[Locked]
    installer: list[Locked]
    size: int
    adjustments: Adjustments
    warnings: list[Problem]
    # Of pip's packages that are behind, each with what holds it back.
    held: dict[str, str]

    @property
    def versions(self) -> dict[str, str]:
        """Under PyPI's names."""
        return provided(self.conda) | {entry.name: entry.version for entry in self.wheels}


@dataclass(frozen=True)
class _Attempt:
    choice: Choice
    conda: list[Locked]
    resolution: Resolution


class Solver:
    def __init__(
        self,
        request: Request,
        keep: Lock | None,
        folder: Path,
        like: Solution | None,
        channels: Gateway,
        progress: Progress,
    ) -> None:
        """`request` has one target. `like` is what the hosts' platform got."""
        (self._target,) = request.targets
        self._request = request
        self._progress = progress
        self._like = {entry.name: entry.version for entry in like.conda} if like else {}
        self._conda = CondaSolver(request, self._target, keep, channels)
        self._pip = PipSolver(request, self._target, keep, folder, like.versions if like else {})
        self._pythons = PythonChooser(request, self._conda, self._pip)
        self._replaced: dict[str, str | None] = {}
        # By name, why the hosts cannot run a newer release.
        self._unfit: dict[str, audit.Fault] = {}
        # The pins that leave no release which the hosts can run, each with its place.
        self._forbidding: list[str] = []

    def solve(self) -> Solution:
        terms = self._conda.terms()
        if self._target.is_further:
            terms, self._replaced = further.without_what_it_lacks(self._request, self._conda, terms)
            self._pip.lines = list(filter(None, self._replaced.values()))
            terms = further.following(self._conda, terms, self._like)
        attempt = self._attempt(terms)
        while (more := self._with_condas_builds(terms, attempt)) != terms:
            terms = more
            attempt = self._attempt(terms)
        while unfit := self._hardware_faults(attempt):
            if not (older := self._avoiding(terms, attempt, unfit)):
                break
            attempt = older
        wheels = attempt.resolution.entries
        if faults := [*unfit, *audit.faults(self._target, attempt.conda, wheels)]:
            raise BadInput(*(self._refusal(fault, fault in unfit) for fault in faults))
        return self._solution(attempt)

    def _refusal(self, fault: audit.Fault, is_unfit: bool) -> Problem:
        message = f"As solved, {fault.what}."
        if is_unfit and self._forbidding:
            message += f"\nNo release that would run goes with {' and '.join(self._forbidding)}."
        return self._request.origin.problem("audit", message, fault.remedy)

    def _attempt(self, terms: Terms) -> _Attempt:
        if not (choice := self._conda.best(terms)):
            raise BadInput(self._conda.conflict(terms))
        if (framework := self._request.replaced_framework) in choice.records:
            raise NeedsConda(choice.bringing(framework))
        if not self._request.pip.is_asked and not self._pip.lines:
            return _Attempt(choice, self._conda.entries(choice.records), Resolution([], {}, {}))
        choice, floors = self._pythons.choose(choice)
        try:
            return self._with_the_wheels_cuda(self._newest_beside(choice, floors))
        except uv.Unresolved as error:
            self._check_replacements(self._conda.entries(choice.records))
            raise self._pip.failure(str(error)) from None

    def _newest_beside(self, choice: Choice, floors: list[str]) -> _Attempt:
        try:
            return self._with_pip(choice, floors)
        except uv.Unresolved:
            choice = self._pythons.giving_way(choice, floors) or choice
        try:
            return self._with_pip(choice, floors)
        except uv.Unresolved:
            return self._with_pip(choice, [])

    def _with_pip(self, choice: Choice, floors: list[str]) -> _Attempt:
        conda = self._conda.entries(choice.records)
        try:
            resolution = self._pip.resolve(tags.python_of(conda), provided(conda), floors)
        except uv.Unresolved as error:
            if not self._lend_the_environment(conda, str(error)):
                raise
            return self._with_pip(choice, floors)
        self._check_replacements(conda)
        return _Attempt(choice, conda, resolution)

    def _check_replacements(self, conda: list[Locked]) -> None:
        if problems := list(self._pip.refusals(tags.python_of(conda), provided(conda))):
            raise BadInput(*problems)

    def _lend_the_environment(self, conda: list[Locked], said: str) -> bool:
        """A setup.py may import the framework just to say what it needs."""
        unread = re.search(r"(?s)Failed to build `([\w.-]+).*No module named '(torch|numpy)'", said)
        names = self._pip.in_environment[1] if self._pip.in_environment else []
        if not unread or unread[1] in names:
            return False
        needed = []
        if unread[2] not in (fixed := provided(conda)):
            if unread[2] not in self._pip.names:
                return False
            needed = self._pip.alone(unread[2], tags.python_of(conda), fixed)
        (micromamba,) = (entry for entry in self._conda.installer() if entry.name == "micromamba")
        contents = Kit(micromamba.download, install_order(conda), needed)
        python = venvs.for_metadata(contents, self._request.pip, self._progress)
        self._pip.in_environment = python, [*names, unread[1]]
        return True

    def _with_the_wheels_cuda(self, attempt: _Attempt) -> _Attempt:
        """conda's CUDA, and with it any nvcc, follows the wheels' as closely as it can."""
        choice = attempt.choice
        of_wheels = kernels.cuda_of_wheels(attempt.resolution.entries)
        if not of_wheels or (cuda := of_wheels[0])[0] not in self._target.cuda_families:
            return attempt
        own = releases.numbers(choice.records["cuda-version"].version)
        for wanted in (cuda[:1],) if choice.pinned else (cuda, cuda[:1]):
            if own[: len(wanted)] == wanted:
                break
            terms = replace(choice.same_python(), families=(cuda[0],))
            moved = self._conda.best(terms.bound(f"cuda-version {kernels.dotted(wanted)}.*"))
            if moved and len(self._conda.behind(moved)) <= len(self._conda.behind(choice)):
                conda = self._conda.entries(moved.records)
                if provided(conda) == provided(attempt.conda):
                    return _Attempt(moved, conda, attempt.resolution)
                return self._with_pip(moved, [])
        return attempt

    def _with_condas_builds(self, terms: Terms, attempt: _Attempt) -> Terms:
        """Takes from conda the wheels that would install, and then not load or not suit."""
        wheels, pip = attempt.resolution.entries, self._request.pip
        by_url = {line.name for line in pip.requirements if line.url}
        if linked := sorted(audit.built_against(attempt.choice.records, wheels).keys() - by_url):
            added = replace(terms, specs=(*terms.specs, *map(self._conda_spec, linked)))
            if not self._conda.is_solvable(added):
                message = (
                    f"PyPI's {', '.join(linked)} cannot be loaded beside conda's framework, "
                    "and the channels have none that goes with it."
                )
                remedy = "Take the framework, and the packages that need it, from `pip`."
                raise BadInput(self._request.origin.problem("unsolvable", message, remedy))
            return added
        is_for_cpus = self._target.has_hosts and not self._target.cuda_families
        if is_for_cpus and pip.from_project and kernels.cuda_of_wheels(wheels):
            # PyPI's torch for Linux is a CUDA build.
            needed = [name for name in _ON_CONDA if name in attempt.resolution.versions]
            return replace(terms, specs=(*terms.specs, *map(self._conda_spec, needed)))
        return terms

    def _conda_spec(self, name: str) -> str:
        lines = [line for line in self._request.pip.requirements if line.name == name]
        versions = conda_versions(lines[0].parsed.specifier) if lines else ""
        return f"{_ON_CONDA.get(name, name)} {versions}".strip()

    def _hardware_faults(self, attempt: _Attempt) -> list[audit.Fault]:
        wheels, own = attempt.resolution.entries, attempt.choice.family
        if not own:
            return []
        if found := list(kernels.faults(self._target, attempt.conda, wheels)):
            return found
        families = {cuda[0] for cuda in kernels.cuda_of_wheels(wheels)}
        if families and own not in families:
            what = (
                f"pip would bring wheels for CUDA {max(families)}, and conda's packages need {own}"
            )
            remedy = f"Choose their release for CUDA {own}, or set `cuda`."
            return [audit.Fault(what, remedy, kernels.without_family(max(families)))]
        if self._request.replaced_framework:
            found = list(kernels.beyond_the_pin(self._target, wheels))
        return found or list(kernels.unmet_needs(wheels, attempt.resolution.sizes))

    def _avoiding(
        self, terms: Terms, attempt: _Attempt, faults: list[audit.Fault]
    ) -> _Attempt | None:
        """None if there is no other solution. The faults then say more than uv's reasons would."""
        against = {text for fault in faults for text in fault.against} - {*self._pip.constraints}
        if not against:
            return None
        self._pip.constraints += sorted(against)
        try:
            other = self._attempt(terms)
        except BadInput:
            self._forbidding = list(self._pins_without_a_release(attempt))
            return None
        for name, version in attempt.resolution.versions.items():
            if other.resolution.versions.get(name, version) != version:
                self._unfit.setdefault(name, faults[0])
        return other

    def _pins_without_a_release(self, attempt: _Attempt) -> Iterator[str]:
        """Those of a framework or its add-ons that cannot be met alone, within the constraints."""
        python, fixed = tags.python_of(attempt.conda), provided(attempt.conda)
        wheels = {entry.name for entry in attempt.resolution.entries if not entry.is_source}
        suspects = wheels & {"jax", *audit.FRAMEWORKS.values(), *audit.BUILT_AGAINST["torch"]}
        for line in self._request.pip.requirements:
            if line.name and line.name in suspects and line.parsed.specifier:
                try:
                    self._pip.alone(line.name, python, fixed)
                except uv.Unresolved as error:
                    if "No solution found" in str(error):
                        yield f"{line.text!r} ({line.place})"

    def _solution(self, attempt: _Attempt) -> Solution:
        choice, resolution, target = attempt.choice, attempt.resolution, self._target
        wheels = resolution.entries
        companions = audit.companions(choice.records, bool(choice.family))
        builds = self._request.pip.own or any(entry.is_source for entry in wheels)
        adjustments = Adjustments(
            added=tuple(s for s in choice.terms.specs if s not in (*target.specs, *companions)),
            replaced=self._replaced,
            revisions=resolution.revisions,
            glibc=target.glibc if builds else None,
            architectures=target.architectures if builds else None,
        )
        behind = self._pip.behind(resolution) if wheels else {}
        holders = {name: self._holder(attempt, name, newest) for name, newest in behind.items()}
        warnings = [
            *self._conda.warnings(choice),
            *self._left_out(),
            *(self._held_back(resolution, name, behind[name], holders[name]) for name in behind),
        ]
        for message in kernels.compiled_at_first_use(target, wheels):
            remedy = "Keep the result: set CUDA_CACHE_MAXSIZE to 4294967296 under `variables`."
            warnings.append(self._request.origin.warning("ptx", message, remedy))
        for fault in kernels.older_than_the_gpus(target, wheels):
            warnings.append(self._request.origin.warning("cuda", f"{fault.what}.", fault.remedy))
        installer = self._conda.installer() if target.has_hosts else []
        size = sum(resolution.sizes.values()) + sum(r.size or 0 for r in choice.records.values())
        return Solution(attempt.conda, wheels, installer, size, adjustments, warnings, holders)

    def _holder(self, attempt: _Attempt, name: str, newest: str) -> str:
        if fault := self._unfit.get(name):
            return f"A newer one does not suit the hosts: {fault.what}."
        python = tags.python_of(attempt.conda)
        return self._pip.why_not(name, newest, python, provided(attempt.conda), attempt.resolution)

    def _held_back(self, resolution: Resolution, name: str, newest: str, holder: str) -> Problem:
        version = resolution.versions[name]
        message = f"pip's {name} is locked at {version}, and the newest is {newest}.\n{holder}"
        remedy = f"To accept this version, pin it under `pip`: {name}=={version}."
        places = (line.place for line in self._request.pip.requirements if line.name == name)
        place = next(places, self._request.origin.place)
        return place.problem("behind", message, remedy, "warning")

    def _left_out(self) -> Iterator[Problem]:
        if names := [package_name(spec) for spec, line in self._replaced.items() if not line]:
            message = (
                f"{self._target.platform} goes without {', '.join(names)}, "
                "which the channels lack there."
            )
            yield self._request.origin.warning("left-out", message, "Do not import that there.")
