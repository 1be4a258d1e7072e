"""Chooses Python for pip's packages, from the metadata of their wheels.

On a Python that is too new, uv walks back through a package's releases, and builds their sources to
learn what they need. So the trials here allow no source, for as long as there is another way.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from packaging.version import Version

from hpcdeploy.envs import audit, releases, tags, uv
from hpcdeploy.envs.conda import Choice, CondaSolver
from hpcdeploy.envs.readers.double_pins import pypi_name
from hpcdeploy.envs.request import Request, package_name
from hpcdeploy.envs.wheels import PipSolver, Trial, provided

_OLDER_PYTHONS = 4


class Chosen(NamedTuple):
    choice: Choice
    # Constraints that keep the requests as new as they were in the trial.
    floors: list[str]


class PythonChooser:
    def __init__(self, request: Request, conda: CondaSolver, pip: PipSolver) -> None:
        self._request = request
        self._conda = conda
        self._pip = pip

    def choose(self, start: Choice) -> Chosen:
        """The newest Python with wheels for recent releases, or else the one with the newest."""
        choices = self._choices(start)
        recent = self._pip.recent_floors(self._fixed_and_loose(start)[0])
        for choice in choices():
            if trial := self._trial(choice, recent, wheels_only=True):
                return self._chosen(choice, trial)
        for wheels_only in (True, False) if recent else (False,):
            best: tuple[Choice, Trial] | None = None
            for choice in choices():
                if trial := self._trial(choice, [], wheels_only):
                    if best and self._merit(trial) <= self._merit(best[1]):
                        break
                    best = choice, trial
            if best:
                return self._chosen(*best)
        # There is no solution. uv's reasons are clearest for a Python that most wheels exist for.
        return Chosen(start if start.pinned else list(choices())[:3][-1], [])

    def giving_way(self, choice: Choice, floors: list[str]) -> Choice | None:
        """With conda's unrequested packages moved to where pip needs them."""
        if not (trial := self._trial(choice, floors, wheels_only=False)):
            return None
        loose = self._fixed_and_loose(choice)[1]
        bounds = []
        for name in choice.records:
            now, wanted = loose.get(pypi_name(name)), trial.versions.get(pypi_name(name))
            if now and wanted and Version(wanted) != Version(now):
                bounds.append(f"{name} {'<=' if Version(wanted) < Version(now) else '>='}{wanted}")
        return self._conda.best(choice.same_python().bound(*bounds)) if bounds else None

    def _choices(self, start: Choice) -> Callable[[], Iterator[Choice]]:
        """conda's solution for each Python that costs it nothing, newest first, solved when needed."""
        own = releases.numbers(start.records["python"].version)
        allowed = {releases.numbers(r.version) for r in self._conda.candidates(start, "python")}
        older = sorted((version for version in allowed if version < own), reverse=True)

        @functools.cache
        def solved(major: int, minor: int) -> Choice | None:
            return self._conda.best(start.terms.bound(f"python {major}.{minor}.*"))

        def choices() -> Iterator[Choice]:
            yield start
            for version in older[:_OLDER_PYTHONS]:
                choice = solved(*version)
                if choice and len(self._conda.behind(choice)) <= len(self._conda.behind(start)):
                    yield choice

        return choices

    def _fixed_and_loose(self, choice: Choice) -> tuple[dict[str, str], dict[str, str]]:
        """conda's Python packages: those that stay, and those that may give way."""
        own = {package_name(s) for s in choice.terms.specs if not self._request.is_from_recipe(s)}
        named = {line.name for line in self._request.pip.requirements}
        entries = self._conda.entries(choice.records)
        fixed = provided(
            [
                entry
                for entry in entries
                if entry.name in audit.FRAMEWORKS
                or (entry.name in own and pypi_name(entry.name) not in named)
            ]
        )
        return fixed, {name: v for name, v in provided(entries).items() if name not in fixed}

    def _trial(self, choice: Choice, floors: list[str], wheels_only: bool) -> Trial | None:
        python = tags.python_of(self._conda.entries(choice.records))
        try:
            return self._pip.trial(python, *self._fixed_and_loose(choice), floors, wheels_only)
        except uv.Unresolved:
            return None

    def _requested(self, trial: Trial) -> dict[str, str]:
        return {name: trial.versions[name] for name in self._pip.names if name in trial.versions}

    def _merit(self, trial: Trial) -> tuple[list[Version], int]:
        return list(map(Version, self._requested(trial).values())), -trial.builds

    def _chosen(self, choice: Choice, trial: Trial) -> Chosen:
        from_conda = provided(self._conda.entries(choice.records))
        floors = [
            f"{name}>={Version(version).public}"
            for name, version in self._requested(trial).items()
            if name not in from_conda
        ]
        return Chosen(choice, floors)
