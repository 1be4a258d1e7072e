"""Keeps the locks beside a cluster file in step with it."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rattler import BuildString, MatchSpec, PackageRecord

from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.envs import audit, lockfile
from hpcdeploy.envs.lockfile import INSTALLER, PIP_KEY, Lock
from hpcdeploy.envs.request import TOOLS, Request, Target, package_name, package_names, request
from hpcdeploy.envs.solve import solve
from hpcdeploy.spec.cluster import Cluster

Say = Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    name: str
    path: Path
    status: Literal["current", "written", "missing", "stale"]
    before: Lock | None
    lock: Lock | None
    reason: str | None = None


def lock_path(cluster: Cluster, name: str) -> Path:
    return cluster.document.path.parent / "locks" / cluster.name / f"{name}.conda-lock.yml"


def names(cluster: Cluster) -> list[str]:
    """Every lock that the file needs."""
    return [*sorted(cluster.spec.environments), *([TOOLS] if cluster.spec.images else [])]


def deployed(cluster: Cluster) -> list[str]:
    """The locks of what `apply` may change."""
    managed = {section for group in cluster.groups.values() for section in group.manage}
    needed = set(cluster.spec.environments) if "environments" in managed else set()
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
    remedy = f"Run `hpcdeploy lock {cluster.document.path}`."
    return request(cluster, outcome.name).origin.problem(f"{outcome.status}-lock", message, remedy)


def refresh(
    cluster: Cluster, found: Outcome, say: Say, update: bool = False, write: bool = True
) -> Outcome:
    if found.status == "current" and not update:
        return found
    say(f"Solving {found.name}")
    source = os.path.relpath(cluster.document.path, found.path.parent)
    lock = solve(request(cluster, found.name), source, None if update else found.lock)
    if found.lock and found.status == "current" and lock.package == found.lock.package:
        return found
    if write:
        found.path.parent.mkdir(parents=True, exist_ok=True)
        partial = found.path.with_name(f".{found.path.name}.{os.getpid()}")
        partial.write_text(lock.text(), "utf-8")
        partial.replace(found.path)
        say(f"Wrote {found.path}: {summary(cluster, found.name, lock)}")
    return Outcome(found.name, found.path, "written", found.lock, lock)


def for_use(
    cluster: Cluster, wanted: Iterable[str], say: Say, write: bool = True
) -> dict[str, Lock]:
    """The locks to deploy. A missing one is solved, and a stale one is refused."""
    found = [inspect(cluster, name) for name in sorted(wanted)]
    if stale := [out_of_date(cluster, outcome) for outcome in found if outcome.status == "stale"]:
        raise BadInput(*stale)
    return {f.name: lock for f in found if (lock := refresh(cluster, f, say, write=write).lock)}


def summary(cluster: Cluster, name: str, lock: Lock) -> str:
    """The versions that were chosen for the packages that people care about."""
    wanted = request(cluster, name).targets[0]
    shown = {"python", "cuda-version", *package_names(cluster, name)}
    packages = [*lock.packages(wanted.platform), *lock.wheels(wanted.platform)]
    chosen = ", ".join(f"{entry.name} {entry.version}" for entry in packages if entry.name in shown)
    size = f"{lock.download_bytes(wanted.platform) / 1e6:,.0f} MB"
    return (
        f"{len(packages)} packages, {size}, "
        f"for {'CUDA' if wanted.cuda_families else 'the CPU'} ({chosen})"
    )


def staleness(lock: Lock, wanted: Request) -> str | None:
    """Why the lock does not satisfy the request, if it does not."""
    if tuple(channel.url for channel in lock.metadata.channels) != wanted.channels:
        return "the channels have changed"
    if sorted(lock.metadata.platforms) != sorted(target.platform for target in wanted.targets):
        return "the hosts' architectures have changed"
    for target in wanted.targets:
        if reason := _target_staleness(lock, target) or _pip_staleness(lock, wanted, target):
            return reason
        for fault in audit.faults(
            target, lock.packages(target.platform), lock.wheels(target.platform)
        ):
            return fault.what
    return None


def _pip_staleness(lock: Lock, wanted: Request, target: Target) -> str | None:
    locked = lock.wheels(target.platform)
    if not wanted.pip.requirements:
        return f"nothing asks for pip's {locked[0].name} any more" if locked else None
    from hpcdeploy.envs import wheels

    if reason := next(
        wheels.unmet(wanted.pip, target, lock.packages(target.platform), locked), None
    ):
        return reason
    changed = lock.metadata.custom_metadata.get(PIP_KEY) != wheels.asked(wanted.pip)
    return "the pip packages or their indexes have changed" if changed else None


def _target_staleness(lock: Lock, target: Target) -> str | None:
    entries = {entry.name: entry for entry in lock.packages(target.platform)}
    records = {
        n: PackageRecord(n, e.version, BuildString(e.build), 0, e.platform)
        for n, e in entries.items()
    }
    if not any(entry.name == "micromamba" for entry in lock.packages(target.platform, INSTALLER)):
        return "it does not pin the installer"
    family, pending = None, list(target.specs)
    if target.cuda_families:
        family = (
            int(entries["cuda-version"].version.split(".")[0])
            if "cuda-version" in entries
            else None
        )
        if family not in target.cuda_families:
            return (
                f"it is for {f'CUDA {family}' if family else 'the CPU'}, "
                "which does not suit the hosts"
            )
        pending += ["cuda-version", *audit.companions(entries, for_cuda=True)]
    for virtual in target.virtual_packages(family):
        name = virtual.name.normalized
        records[name] = PackageRecord(
            name, str(virtual.version), virtual.build_string, 0, target.platform
        )

    reached: set[str] = set()
    while pending:
        spec = pending.pop()
        name = package_name(spec)
        elsewhere = name in entries and not target.allows_source(name, entries[name].url)
        if name not in records or elsewhere or not MatchSpec(spec).matches(records[name]):
            if "[when" in spec.replace(" ", "") or ",when=" in spec.replace(" ", ""):
                continue  # A conditional dependency, whose condition the solver found false.
            return (
                f"the hosts do not provide {spec}"
                if name.startswith("__")
                else f"it does not satisfy {spec!r}"
            )
        if name in entries and name not in reached:
            reached.add(name)
            pending += [
                f"{dependency} {rule}".strip()
                for dependency, rule in entries[name].dependencies.items()
            ]
    unused = sorted(set(entries) - reached)
    return f"nothing asks for {', '.join(unused[:5])} any more" if unused else None


def moves(outcome: Outcome) -> list[str]:
    """What differs between a lock and the one that it replaced."""
    if not outcome.before or not outcome.lock:
        return []
    old, new = (
        {
            (
                e.name,
                e.platform,
                e.manager,
            ): f"{e.version} {'pip' if e.manager == 'pip' else e.build}"
            for e in k.package
        }
        for k in (outcome.before, outcome.lock)
    )
    changed = (key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key))
    return list(
        dict.fromkeys(
            f"{key[0]}: {old.get(key, 'absent')} -> {new.get(key, 'absent')}" for key in changed
        )
    )
