"""Whether a lock still satisfies its request. It asks no channel and no index."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from rattler import BuildString, MatchSpec, PackageRecord

from hpcdeploy import catalog
from hpcdeploy.envs import audit, forms, kernels
from hpcdeploy.envs.lockfile import INSTALLER, PIP_KEY, PROJECT_KEY, Lock
from hpcdeploy.envs.readers.requirements import Pip
from hpcdeploy.envs.request import Request, Target, package_name


def asked(pip: Pip, lock: Lock | None = None) -> str:
    """A digest of what a lock cannot show: the packages and extras that were asked for, and where."""
    names = [
        r.typed
        or (f"{r.name}{sorted(r.parsed.extras)}{r.url}{r.parsed.marker}" if r.name else r.text)
        for r in pip.requirements
    ]
    if not lock or PROJECT_KEY in lock.metadata.custom_metadata:
        names += filter(None, [pip.dynamic, pip.own and f"own {pip.own.name}"])
    elif pip.project and any(entry.path == pip.project.folder for entry in lock.package):
        names.append(".")
    if not names:
        return ""
    names.sort()
    # A folder's path depends on where the repository was cloned.
    options = [(o.flag, re.sub("^/.*/", "", o.value or "")) for o in pip.options]
    project = [pip.project.digest] if pip.project else []
    return hashlib.sha256(json.dumps([names, options, *project]).encode()).hexdigest()[:16]


def staleness(lock: Lock, wanted: Request) -> str | None:
    """Why the lock does not satisfy the request, if it does not."""
    if tuple(channel.url for channel in lock.metadata.channels) != wanted.channels:
        return "the channels have changed"
    if sorted(lock.metadata.platforms) != sorted(target.platform for target in wanted.targets):
        return "its platforms, or the hosts' architectures, have changed"
    for target in wanted.targets:
        if reason := on_platform(lock, wanted, target):
            return reason
    digest = asked(wanted.pip, lock)
    if lock.metadata.custom_metadata.get(PIP_KEY, "") == digest:
        return None
    if not digest:
        return "nothing asks for its pip packages any more"
    return "the pip packages or their indexes have changed"


def on_platform(lock: Lock, wanted: Request, target: Target) -> str | None:
    choices = forms.forms(wanted, target)
    wanted = forms.of_lock(choices, lock) or choices[-1]
    (target,) = wanted.targets
    adjusted = lock.adjustments(target.platform)
    if gone := [spec for spec in adjusted.replaced if spec not in target.specs]:
        return f"nothing asks for {gone[0]} any more"
    specs = [spec for spec in (*target.specs, *adjusted.added) if spec not in adjusted.replaced]
    if wanted.pip.python_version and PROJECT_KEY not in lock.metadata.custom_metadata:
        # The release that wrote this lock did not read .python-version.
        specs = [spec for spec in specs if spec != wanted.pip.python_version.spec]
    target = replace(target, specs=tuple(specs))
    conda, wheels = lock.packages(target.platform), lock.wheels(target.platform)
    faults = chain(kernels.faults(target, conda, wheels), audit.faults(target, conda, wheels))
    return (
        _target_staleness(lock, target)
        or next(_pip_staleness(lock, wanted, target), None)
        or next((fault.what for fault in faults), None)
    )


def _pip_staleness(lock: Lock, wanted: Request, target: Target) -> Iterator[str]:
    pip, locked = wanted.pip, lock.wheels(target.platform)
    adjusted = lock.adjustments(target.platform)
    if not pip.is_asked and not pip.project:
        if locked and not any(adjusted.replaced.values()):
            yield "nothing asks for its pip packages any more"
        return
    from hpcdeploy.envs import sources, tags, wheels

    conda = lock.packages(target.platform)
    python = tags.python_of(conda)
    versions = wheels.provided(conda) | {entry.name: entry.version for entry in locked}
    for line in (*pip.requirements, *pip.constraints):
        if not line.name or not (applying := tags.applying(line, target, python)):
            continue
        version = versions.get(line.name)
        if not version and line in pip.constraints:
            continue
        if not version or not applying.specifier.contains(version, prereleases=True):
            yield f"it does not satisfy {line.text!r}"
        elif wheels.has_other_hash(line, locked):
            yield f"its {line.name} has none of the hashes that are given"
    known = tags.ranks(target, python)
    for entry in locked:
        if entry.path and not entry.path.exists():
            yield f"{entry.path} is gone"
        elif entry.path and sources.digest(entry.path, wanted.ignored) != entry.hash.sha256:
            yield f"{entry.name} has changed in {entry.path}"
        elif not entry.is_source and tags.rank(entry.file_name, known) is None:
            yield f"the hosts cannot run {entry.file_name}"
    if adjusted.glibc and catalog.version(adjusted.glibc) > catalog.version(target.glibc):
        yield f"its sources are built for glibc {adjusted.glibc}"
    if adjusted.architectures is not None and (
        lacking := sorted(set(target.architectures) - set(adjusted.architectures))
    ):
        yield f"its sources are not built for GPUs of compute capability {lacking[0]}"


def _target_staleness(lock: Lock, target: Target) -> str | None:
    entries = {entry.name: entry for entry in lock.packages(target.platform)}
    records = {
        n: PackageRecord(n, e.version, BuildString(e.build), 0, e.platform)
        for n, e in entries.items()
    }
    installers = [entry.name for entry in lock.packages(target.platform, INSTALLER)]
    if target.has_hosts and "micromamba" not in installers:
        return "it does not pin the installer"
    family, pending = None, list(target.specs)
    if target.cuda_families:
        family = (
            int(entries["cuda-version"].version.split(".")[0])
            if "cuda-version" in entries
            else None
        )
        if family not in target.cuda_families:
            if not family:
                return "it is for the CPU, and the environment is for GPUs"
            return f"it is for CUDA {family}. {target.obstacle(family)[0]}"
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
            return _unmet(spec, target)
        if name in entries and name not in reached:
            reached.add(name)
            pending += [
                f"{dependency} {rule}".strip()
                for dependency, rule in entries[name].dependencies.items()
            ]
    unused = sorted(set(entries) - reached)
    return f"nothing asks for {', '.join(unused[:5])} any more" if unused else None


def _unmet(spec: str, target: Target) -> str:
    if spec.startswith("__"):
        return f"the hosts do not provide {spec}"
    for card in target.cards:
        first = kernels.dotted(card.gpu.first_cuda)
        if spec == f"cuda-version >={first}":
            return f"{card} needs CUDA {first} or later"
    return f"it does not satisfy {spec!r}"
