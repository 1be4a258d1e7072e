"""Solves a request into a lock."""

import asyncio
import hashlib
import re
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import rattler
from rattler.exceptions import GatewayError, InvalidChannelError, SolverError

from hpcdeploy.envs import cache
from hpcdeploy.envs.lockfile import INSTALLER, Channel, Hashes, Lock, Locked, Metadata
from hpcdeploy.envs.request import Request, Target, package_name
from hpcdeploy.problems import Failure, Problem


class Unsolvable(Exception):
    """No set of packages meets the request. The text is the solver's explanation."""


def solve(request: Request, source: str, keep: Lock | None) -> Lock:
    """Packages in `keep` stay at their version unless something forces them to move."""
    try:
        packages = [entry for target in request.targets for entry in asyncio.run(_solve(request, target, keep))]
    except (GatewayError, InvalidChannelError) as error:
        message = f"Cannot read the channels of {request.name}: {cache.without_credentials(str(error))}."
        raise Failure(Problem("channel", message, cache.NETWORK_REMEDY)) from None
    # conda-lock requires this hash. hpcdeploy does not read it, and asks whether the lock satisfies the request.
    hashes = {t.platform: hashlib.sha256("\n".join(t.specs).encode()).hexdigest() for t in request.targets}
    channels = [Channel(url=channel) for channel in request.channels]
    metadata = Metadata(content_hash=hashes, channels=channels, platforms=list(hashes), sources=[source])
    return Lock(metadata=metadata, package=packages)


async def _solve(request: Request, target: Target, keep: Lock | None) -> list[Locked]:
    gateway = rattler.Gateway.from_config(cache.settings(), cache.folder() / "repodata")
    platforms = [rattler.Subdir(target.platform), rattler.Subdir("noarch")]

    async def attempt(specs: Sequence[str], family: int | None, category: str) -> list[Locked]:
        kept = {entry.name: entry.url for entry in keep.packages(target.platform, category)} if keep else {}
        known = await gateway.query(list(request.channels), platforms, list(kept), recursive=False) if kept else []
        records = await rattler.solve(
            request.channels,
            [rattler.MatchSpec(spec) for spec in specs],
            gateway=gateway,
            platforms=platforms,
            virtual_packages=target.virtual_packages(family),
            locked_packages=[r for found in known for r in found if kept.get(r.name.normalized) == r.url],
            # Hosts unpack the installer with Python's standard library, which cannot read .conda files.
            package_format_selection=rattler.PackageFormatSelection.ONLY_TAR_BZ2 if category == INSTALLER else None,
        )
        return [_entry(record, target, category) for record in sorted(records, key=lambda r: r.name.normalized)]

    reasons = []
    for family in target.cuda_families or (None,):
        try:
            specs = [f"cuda-version {family}.*", *target.specs] if family else target.specs
            return await attempt(specs, family, "main") + await attempt(["micromamba >=2"], None, INSTALLER)
        except SolverError as error:
            lines = str(error).strip().splitlines()
            reasons.append("\n".join([*([f"With CUDA {family}:"] if family else []), *(x[:160] for x in lines[:20])]))
    raise Unsolvable("\n".join(reasons))


def _entry(record: rattler.RepoDataRecord, target: Target, category: str) -> Locked:
    if not record.sha256 or not record.md5:
        raise Unsolvable(f"The channel gives no checksum for {record.file_name}.")
    return Locked(
        name=record.name.normalized,
        version=str(record.version),
        platform=target.platform,
        dependencies={package_name(d): re.sub(r"^[\w.-]+\s*", "", d) for d in sorted(record.depends)},
        url=record.url,
        hash=Hashes(md5=record.md5.hex(), sha256=record.sha256.hex()),
        category=category,
        optional=category != "main",
    )


def install_order(packages: list[Locked]) -> list[Locked]:
    """Dependencies first, since an explicit install links packages in the order given."""
    by_name = {entry.name: entry for entry in packages}
    graph = {entry.name: [name for name in entry.dependencies if name in by_name] for entry in packages}
    while True:
        try:
            return [by_name[name] for name in TopologicalSorter(graph).static_order()]
        except CycleError as error:
            # Such as python and pip. Python is never the one that waits, since it places noarch packages.
            cycle = error.args[1]
            index = cycle.index("python", 1) if "python" in cycle else 1
            graph[cycle[index]].remove(cycle[index - 1])
