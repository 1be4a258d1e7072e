"""Solves a request into a lock."""

import hashlib
from pathlib import Path

from hpcdeploy.base.problems import Problem
from hpcdeploy.envs import lockfile, staleness
from hpcdeploy.envs.lockfile import Adjustments, Channel, Lock, Locked, Metadata
from hpcdeploy.envs.request import Request
from hpcdeploy.envs.sides import Sides, Solution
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
    notes = {lockfile.PIP_KEY: staleness.asked(request.pip)} if request.pip.requirements else {}
    warnings = []
    first: Solution | None = None
    for target in request.targets:
        solution = Sides(request, target, keep, folder, first, progress).solve()
        first = first or solution
        conda = [
            lockfile.located(entry, folder) for entry in (*solution.conda, *solution.installer)
        ]
        packages += [*conda[: len(solution.conda)], *solution.wheels, *conda[len(solution.conda) :]]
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
    return Lock(metadata=metadata, package=packages), warnings
