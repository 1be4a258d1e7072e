"""Solves a request into a lock, in the form that gives the newest release of its framework."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from rattler import MatchSpec

from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.envs import conda, forms, lockfile, releases, staleness, uv
from hpcdeploy.envs.lockfile import Adjustments, Channel, Lock, Locked, Metadata
from hpcdeploy.envs.request import Request, Target, package_name
from hpcdeploy.envs.solver import NeedsConda, Solution, Solver
from hpcdeploy.state.progress import Progress


def solve(
    request: Request,
    progress: Progress,
    source: str = "",
    folder: Path = Path(),
    keep: Lock | None = None,
) -> tuple[Lock, list[Problem]]:
    """Gives the warnings too. `folder` is to hold the lock, and `source` leads from there to the
    cluster file. Packages in `keep` stay at their version unless something forces them to move.
    """
    packages: list[Locked] = []
    notes = {lockfile.PIP_KEY: staleness.asked(request.pip)} if request.pip.is_asked else {}
    own = request.pip.own
    if request.pip.project or own:
        notes[lockfile.PROJECT_KEY] = own.name if own else ""
    warnings = []
    first: Solution | None = None
    for target in request.targets:
        solution = _Forms(request, target, keep, folder, first, progress).best()
        first = first or solution
        packages += [lockfile.located(entry, folder) for entry in solution.conda]
        for entry in solution.wheels:
            if own and entry.path == own.folder:
                notes[lockfile.PROJECT_KEY] = entry.name
            else:
                packages.append(entry)
        packages += [lockfile.located(entry, folder) for entry in solution.installer]
        warnings += solution.warnings
        notes[lockfile.size_key(target.platform)] = str(solution.size)
        if solution.adjustments != Adjustments():
            noted = solution.adjustments.model_dump_json(exclude_defaults=True)
            notes[lockfile.adjustments_key(target.platform)] = noted
    # conda-lock requires this hash. hpcdeploy instead asks whether the lock satisfies the request.
    hashes = {
        target.platform: hashlib.sha256("\n".join(target.specs).encode()).hexdigest()
        for target in request.targets
    }
    metadata = Metadata(
        content_hash=hashes,
        channels=[Channel(url=channel) for channel in request.channels],
        platforms=list(hashes),
        sources=[source],
        custom_metadata=notes,
    )
    return Lock(metadata=metadata, package=packages), list(dict.fromkeys(warnings))


class _Forms:
    """Chooses among the forms of one platform."""

    def __init__(
        self,
        request: Request,
        target: Target,
        keep: Lock | None,
        folder: Path,
        like: Solution | None,
        progress: Progress,
    ) -> None:
        self._request = request
        self._target = target
        self._keep = keep
        self._like = like
        self._forms = forms.forms(request, target)
        self._folder = folder
        self._progress = progress
        self._channels = conda.gateway()
        self._failures: list[BadInput | Failure] = []
        # The specs that bring conda's build of the framework.
        self._needing_conda: list[str] = []

    def best(self) -> Solution:
        *with_wheels, from_conda = self._forms
        if not (wheels := self._request.wheels):
            return self._solve(from_conda)
        if (settled := self._settled()) and (solution := self._tried(settled)):
            return solution
        self._failures.clear()
        if self._is_pinned_under_conda(wheels.replace[0]):
            return self._solve(from_conda)
        name = wheels.framework
        with ThreadPoolExecutor(1) as aside:
            newest = aside.submit(self._newest, name)
            found = []
            for form in with_wheels:
                if solution := self._tried(form):
                    if name not in solution.held:
                        return solution
                    found.append(solution)
            if solution := self._tried(from_conda):
                found.append(solution)
        if not found:
            # Where the index lacks the framework, the wheels' failure says nothing of the request.
            raise self._failures[0 if newest.result() else -1]
        best = max(found, key=lambda one: releases.numbers(one.versions.get(name, "0")))
        if best is not solution:
            return best
        return replace(best, warnings=[*best.warnings, *self._held_back(found, newest.result())])

    def _is_pinned_under_conda(self, name: str) -> bool:
        return any(
            package_name(spec) == name and MatchSpec(spec).version not in (None, "*")
            for spec in self._target.specs
        )

    def _settled(self) -> Request | None:
        """An earlier lock keeps its form, and a further platform follows the hosts'."""
        if self._keep and self._target.platform in self._keep.metadata.platforms:
            return forms.of_lock(self._forms, self._keep)
        if self._like and not self._target.has_hosts and (wheels := self._request.wheels):
            from_conda = any(entry.name == wheels.replace[0] for entry in self._like.conda)
            return self._forms[-1 if from_conda else 0]
        return None

    def _solve(self, form: Request) -> Solution:
        return Solver(
            form, self._keep, self._folder, self._like, self._channels, self._progress
        ).solve()

    def _tried(self, form: Request) -> Solution | None:
        try:
            return self._solve(form)
        except NeedsConda as needs:
            self._needing_conda = needs.specs
        except (BadInput, Failure) as failure:
            self._failures.append(failure)
        return None

    def _newest(self, name: str) -> str | None:
        try:
            return uv.newest([name], uv.index_flags(self._request.pip))[name].version
        except uv.Unresolved:
            return None

    def _held_back(self, found: list[Solution], newest: str | None) -> list[Problem]:
        """Why the last of these, which is conda's, was taken though the makers have a newer release."""
        wheels = self._request.wheels
        assert wheels
        name, version = wheels.replace[0], found[-1].versions.get(wheels.framework, "0")
        failed = self._failures[0].problems[0] if self._failures else None
        is_unknown = not newest and failed and failed.code == "index"
        if not is_unknown and releases.numbers(version) >= releases.numbers(newest):
            return []
        remedy = (
            f"To accept this version, pin it under `packages`: {name}={releases.minor(version)}."
        )
        if self._needing_conda:
            labels = " and ".join(map(self._request.label, self._needing_conda))
            cause = f"It is held back by {labels}, which takes it from conda."
            remedy = f"Move that to `pip`. {remedy}"
        elif len(found) > 1:
            cause = found[0].held[wheels.framework]
        elif failed:
            cause = f"Its wheels cannot be used. {failed.message}"
        else:
            cause = "The newer wheels bring CUDA, and this environment is for the CPU."
        message = f"conda's {name} is locked at {version}, and the newest is {newest or 'unknown'}."
        return [wheels.origin.warning("behind", f"{message}\n{cause}", remedy)]
