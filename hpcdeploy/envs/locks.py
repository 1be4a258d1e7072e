"""Keeps the locks beside a cluster file in step with it."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from rattler import Version

from hpcdeploy.base import effects
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.envs import kernels, lockfile
from hpcdeploy.envs.lockfile import Hashes, Lock, Locked
from hpcdeploy.envs.request import PY_SPY, TOOLS, package_names, request
from hpcdeploy.envs.staleness import staleness
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Saying

Say = Callable[[str], None]
_TRAINING = {"torch", "tensorflow", "jax", "lightning", "transformers", "deepspeed", "vllm"}


@dataclass(frozen=True)
class Outcome:
    name: str
    path: Path
    status: Literal["current", "written", "missing", "stale"]
    before: Lock | None
    lock: Lock | None
    reason: str | None = None
    warnings: tuple[Problem, ...] = ()


def lock_path(cluster: Cluster, name: str) -> Path:
    return cluster.document.path.parent / "locks" / cluster.name / f"{name}.conda-lock.yml"


def names(cluster: Cluster) -> list[str]:
    """Every lock that the file needs."""
    tools = {TOOLS: bool(cluster.spec.images), PY_SPY: _needs_py_spy(cluster)}
    return [*sorted(cluster.spec.environments), *(name for name in tools if tools[name])]


def _needs_py_spy(cluster: Cluster) -> bool:
    """Where Slurm runs trainings, and the site's channels have it."""

    def has_forge(channels: Iterable[str]) -> bool:
        return any(channel.rstrip("/").endswith("conda-forge") for channel in channels)

    return (
        cluster.scheduler == "slurm"
        and has_forge(cluster.spec.software.channels)
        and any(
            has_forge(request(cluster, name).channels)
            and not _TRAINING.isdisjoint(package_names(cluster, name))
            for name in cluster.spec.environments
        )
    )


def deployed(cluster: Cluster) -> list[str]:
    """The locks of what `apply` may change."""
    managed = {section for group in cluster.groups.values() for section in group.manage}
    needed = {*cluster.spec.environments, PY_SPY} if "environments" in managed else set()
    if cluster.spec.images and "images" in managed:
        needed |= {TOOLS, *(image.environment for image in cluster.spec.images.build.values())}
    return [name for name in names(cluster) if name in needed]


def inspect(cluster: Cluster, name: str) -> Outcome:
    path, wanted = lock_path(cluster, name), request(cluster, name)
    if not path.exists():
        return Outcome(name, path, "missing", None, None, "there is none")
    lock = lockfile.read(path)
    reason = staleness(lock, wanted)
    return Outcome(name, path, "stale" if reason else "current", lock, lock, reason)


def out_of_date(cluster: Cluster, outcome: Outcome) -> Problem:
    message = f"The lock {outcome.path} is out of date: {outcome.reason}."
    if outcome.status == "missing":
        message = f"The lock {outcome.path} is missing."
    remedy = f"Run `hpcdeploy lock {cluster.document.path}`."
    return request(cluster, outcome.name).origin.problem(f"{outcome.status}-lock", message, remedy)


def refresh(
    cluster: Cluster, found: Outcome, say: Say, update: bool = False, write: bool = True
) -> Outcome:
    if found.status == "current" and not update:
        return found
    say(f"Solving {found.name}")
    source = os.path.relpath(cluster.document.path, found.path.parent)
    from hpcdeploy.envs.solve import solve

    keep = None if update else found.lock
    wanted = request(cluster, found.name)
    lock, warnings = solve(wanted, Saying(say), source, found.path.parent.absolute(), keep)
    if found.lock and found.status == "current" and lock.package == found.lock.package:
        return replace(found, warnings=tuple(warnings))
    if write:
        effects.changing(None if found.lock else _removal(found.path))
        found.path.parent.mkdir(parents=True, exist_ok=True)
        partial = found.path.with_name(f".{found.path.name}.{os.getpid()}")
        partial.write_text(lock.text(), "utf-8")
        partial.replace(found.path)
        say(f"Wrote {found.path}: {summary(cluster, found.name, lock)}")
    return Outcome(found.name, found.path, "written", found.lock, lock, warnings=tuple(warnings))


def _removal(lock: Path) -> Callable[[], None]:
    """Of a lock that is yet to be written, with the folders that are made for it."""
    folders = [folder for folder in lock.parents if not folder.exists()]

    def remove() -> None:
        lock.unlink(missing_ok=True)
        for folder in folders:
            folder.rmdir()

    return remove


def for_use(
    cluster: Cluster, wanted: Iterable[str], say: Say, write: bool = True
) -> dict[str, Lock]:
    """The locks to deploy. A missing one is solved, and a stale one is refused."""
    found = [inspect(cluster, name) for name in sorted(wanted)]
    if stale := [out_of_date(cluster, outcome) for outcome in found if outcome.status == "stale"]:
        raise BadInput(*stale)
    fresh = [refresh(cluster, outcome, say, write=write) for outcome in found]
    for warning in (warning for outcome in fresh for warning in outcome.warnings):
        say(str(warning))
    return {found.name: _as_of_now(cluster, found, found.lock) for found in fresh if found.lock}


def _as_of_now(cluster: Cluster, outcome: Outcome, lock: Lock) -> Lock:
    """With what goes into builds and not into the lock."""
    name = lock.metadata.custom_metadata.get(lockfile.PROJECT_KEY)
    if not name and not any(entry.is_source for entry in lock.package):
        return lock
    from hpcdeploy.envs import sources

    wanted, own = request(cluster, outcome.name), None
    if name and (project := wanted.pip.own):
        relative = os.path.relpath(project.folder, outcome.path.parent)
        own = Locked(
            name=name,
            version=project.version,
            manager="pip",
            platform="",
            url=f"file:{quote(relative)}",
            hash=Hashes(sha256=sources.digest(project.folder, wanted.ignored)),
            path=project.folder,
        )
    return lock.model_copy(update={"own": own, "variables": dict(wanted.variables)})


def summary(cluster: Cluster, name: str, lock: Lock) -> str:
    """The versions that were chosen for the packages that people care about."""
    wanted = request(cluster, name).targets[0]
    shown = {"python", *package_names(cluster, name)} - {"cuda-version", "pip"}
    conda, wheels = lock.packages(wanted.platform), lock.wheels(wanted.platform)
    # A folder is locked by its files, and has no version.
    chosen = ", ".join(
        f"{e.name} {e.version}".removesuffix(" 0" if e.path else "")
        for e in (*conda, *wheels)
        if e.name in shown
    )
    size = f"{lock.download_bytes(wanted.platform) / 1e6:,.0f} MB"
    cuda = kernels.cuda_of(conda, wheels)
    purpose = f"CUDA {kernels.dotted(cuda)}" if cuda and wanted.cuda_families else "the CPU"
    return f"{len(conda) + len(wheels)} packages, {size}, for {purpose} ({chosen})"


def moves(outcome: Outcome) -> list[str]:
    """What differs between a lock and the one that it replaced. Downgrades come first."""
    if not outcome.before or not outcome.lock:
        return []
    old, new = (
        {(entry.name, entry.platform, entry.manager): entry for entry in lock.package}
        for lock in (outcome.before, outcome.lock)
    )
    down, others = [], []
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        line = f"{key[0]}: {_release(before)} -> {_release(after)}"
        if before and after and Version(after.version) < Version(before.version):
            down.append(f"{line} (a downgrade)")
        elif _release(before) != _release(after):
            others.append(line)
        elif before and after and before.hash.sha256 != after.hash.sha256:
            others.append(f"{key[0]}: {_release(after)}, with other contents")
    return list(dict.fromkeys([*down, *others]))


def _release(entry: Locked | None) -> str:
    if not entry:
        return "absent"
    return f"{entry.version} {'pip' if entry.manager == 'pip' else entry.build}"
