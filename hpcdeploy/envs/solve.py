"""Solves a request into a lock."""

import asyncio
import hashlib
import re
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import rattler
from rattler.exceptions import GatewayError, InvalidChannelError, SolverError

from hpcdeploy.agent.problems import BadInput, Failure, Problem
from hpcdeploy.envs import audit, cache, conflict
from hpcdeploy.envs.lockfile import (
    INSTALLER,
    PIP_KEY,
    Channel,
    Hashes,
    Lock,
    Locked,
    Metadata,
    size_key,
)
from hpcdeploy.envs.request import Request, Target, package_name

Records = list[rattler.RepoDataRecord]


def solve(request: Request, source: str, keep: Lock | None) -> Lock:
    """Packages in `keep` stay at their version unless something forces them to move."""
    packages, notes = [], {}
    for target in request.targets:
        try:
            records, installer = asyncio.run(_Solver(request, target, keep).solve())
        except (GatewayError, InvalidChannelError) as error:
            message = (
                f"Cannot read the channels of {request.name}: "
                f"{cache.without_credentials(str(error))}."
            )
            raise Failure(Problem("channel", message, cache.NETWORK_REMEDY)) from None
        main, from_pip, size = (
            [_entry(request, target, r, "main") for r in records],
            list[Locked](),
            0,
        )
        if request.pip.requirements:
            from hpcdeploy.envs import wheels

            from_pip, size = wheels.resolve(
                request, target, main, keep.wheels(target.platform) if keep else []
            )
            notes[PIP_KEY] = wheels.asked(request.pip)
        if found := list(audit.faults(target, main, from_pip)):
            raise BadInput(
                *(request.origin.problem("audit", f"As solved, {f.what}.", f.remedy) for f in found)
            )
        packages += [
            *main,
            *from_pip,
            *(_entry(request, target, record, INSTALLER) for record in installer),
        ]
        notes[size_key(target.platform)] = str(size + sum(record.size or 0 for record in records))
    # conda-lock requires this hash. hpcdeploy does not read it, and asks whether the lock satisfies
    # the request.
    hashes = {
        t.platform: hashlib.sha256("\n".join(t.specs).encode()).hexdigest() for t in request.targets
    }
    channels = [Channel(url=channel) for channel in request.channels]
    metadata = Metadata(
        content_hash=hashes,
        channels=channels,
        platforms=list(hashes),
        sources=[source],
        custom_metadata=notes,
    )
    return Lock(metadata=metadata, package=packages)


class _Solver:
    def __init__(self, request: Request, target: Target, keep: Lock | None) -> None:
        self._request, self._target, self._keep = request, target, keep
        self._gateway = rattler.Gateway.from_config(cache.settings(), cache.folder() / "repodata")
        self._platforms = [rattler.Subdir(target.platform), rattler.Subdir("noarch")]

    async def solve(self) -> tuple[Records, Records]:
        """The environment, and its installer."""
        request, target = self._request, self._target
        rules = audit.constraints(target)
        kept = await self._kept("main")
        records = await self._environment(kept, list(rules))
        if records is None:
            raise BadInput(await conflict.explain(request, target, rules, self._why_not))
        try:
            installer = await self._attempt(
                ["micromamba >=2"], [], None, await self._kept(INSTALLER), installer=True
            )
        except SolverError:
            message = (
                "None of its channels has micromamba 2, which installs it: "
                f"{', '.join(request.channels)}."
            )
            raise BadInput(
                request.origin.problem("unsolvable", message, "Add conda-forge, last.")
            ) from None
        return records, installer

    async def _environment(self, kept: Records, constraints: list[str]) -> Records | None:
        before = [r.version.segments()[0][0] for r in kept if r.name.normalized == "cuda-version"]
        families: Sequence[int | None] = sorted(
            self._target.cuda_families, key=lambda f: f not in before
        ) or [None]
        # First with nothing allowed to move, then with the old versions merely preferred.
        tries = [(family, True) for family in families[: bool(kept)]] + [
            (family, False) for family in families
        ]
        for family, pinned in tries:
            specs = list(self._target.specs)
            try:
                records = await self._attempt(specs, constraints, family, kept, pinned)
                names = {record.name.normalized for record in records}
                if lacking := [
                    name for name in audit.companions(names, bool(family)) if name not in names
                ]:
                    return await self._attempt(
                        [*specs, *lacking], constraints, family, kept, pinned
                    )
                return records
            except SolverError:
                continue
        return None

    async def _why_not(self, specs: Sequence[str], constraints: Sequence[str]) -> str | None:
        reasons = []
        for family in self._target.cuda_families or (None,):
            try:
                await self._attempt(specs, constraints, family, [])
                return None
            except SolverError as error:
                lines = cache.without_credentials(str(error)).strip().splitlines()
                reasons += [
                    *([f"With CUDA {family}:"] if family else []),
                    *(line[:160] for line in lines[:12]),
                ]
        return "\n".join(reasons)

    async def _kept(self, category: str) -> Records:
        entries = self._keep.packages(self._target.platform, category) if self._keep else []
        if not (
            urls := {e.name: e.url for e in entries if self._target.allows_source(e.name, e.url)}
        ):
            return []
        known = await self._gateway.query(
            list(self._request.channels), self._platforms, list(urls), recursive=False
        )
        return [
            record
            for found in known
            for record in found
            if urls.get(record.name.normalized) == record.url
        ]

    async def _attempt(
        self,
        specs: Sequence[str],
        constraints: Sequence[str],
        family: int | None,
        kept: Records,
        pinned: bool = False,
        installer: bool = False,
    ) -> Records:
        records = await rattler.solve(
            self._request.channels,
            [
                rattler.MatchSpec(spec)
                for spec in (*([f"cuda-version {family}.*"] if family else []), *specs)
            ],
            constraints=[rattler.MatchSpec(constraint) for constraint in constraints],
            gateway=self._gateway,
            platforms=self._platforms,
            virtual_packages=self._target.virtual_packages(family),
            locked_packages=kept,
            pinned_packages=kept if pinned else [],
            # Hosts unpack the installer with Python's standard library, which cannot read .conda
            # files.
            package_format_selection=rattler.PackageFormatSelection.ONLY_TAR_BZ2
            if installer
            else None,
        )
        return sorted(records, key=lambda record: record.name.normalized)


def _entry(
    request: Request, target: Target, record: rattler.RepoDataRecord, category: str
) -> Locked:
    if not record.sha256 or not record.md5:
        message = f"The channel gives no checksum for {record.file_name}."
        raise BadInput(
            request.origin.problem(
                "unlockable", message, "Index the channel again, or use another."
            )
        )
    return Locked(
        name=record.name.normalized,
        version=str(record.version),
        platform=target.platform,
        dependencies=_dependencies(record.depends),
        url=record.url,
        hash=Hashes(md5=record.md5.hex(), sha256=record.sha256.hex()),
        category=category,
        optional=category != "main",
    )


def _dependencies(depends: list[str]) -> dict[str, str]:
    return {package_name(spec): re.sub(r"^[\w.-]+\s*", "", spec) for spec in sorted(depends)}


def install_order(packages: list[Locked]) -> list[Locked]:
    """Dependencies first, since an explicit install links packages in the order given."""
    by_name = {entry.name: entry for entry in packages}
    graph = {
        entry.name: [name for name in entry.dependencies if name in by_name] for entry in packages
    }
    while True:
        try:
            return [by_name[name] for name in TopologicalSorter(graph).static_order()]
        except CycleError as error:
            # Such as python and pip. Python is never the one that waits, since it places noarch
            # packages.
            cycle = error.args[1]
            index = cycle.index("python", 1) if "python" in cycle else 1
            graph[cycle[index]].remove(cycle[index - 1])
