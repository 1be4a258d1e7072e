"""Whether a host can have the new release. Nothing here changes the host."""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.slurm_upgrade.order import Order, read_progress
from hpcdeploy.agent.slurm_upgrade.packages import (
    MANAGERS,
    Debs,
    Rpms,
    UpgradeError,
    offered_plugin,
    release_in,
)


@dataclass(frozen=True)
class Choice:
    # The version of each package to install, and the installed ones among them that are Slurm's.
    new: dict[str, str]
    replaced: list[str]


def choose(manager: Debs | Rpms, order: Order) -> Choice:
    """Raises UpgradeError, with words that go on from the host's name."""
    family = manager.family(order.client)
    wanted = {manager.of_release(name, order.release): name for name in family}
    while (found := manager.install([*wanted, *order.plugins])).missing:
        # A library has its release in its name, so the new release has none of that name.
        lacking = [spec for spec in wanted if _is_among(spec, wanted[spec], found.missing)]
        needed = [wanted[spec] for spec in lacking if not re.match(r"lib\D+\d", wanted[spec])]
        if needed or not lacking:
            cause = f" ({found.error})" if found.error else ""
            names = ", ".join(needed or found.missing)
            raise UpgradeError(f"no repository has {names} for Slurm {order.release}{cause}")
        wanted = {spec: name for spec, name in wanted.items() if spec not in lacking}
    if found.error:
        raise UpgradeError(f"the new packages cannot be installed: {found.error.rstrip('.')}")
    if found.removed:
        # Debian's slurmctld cancels every job when it is removed.
        raise UpgradeError(f"the new packages would remove {', '.join(found.removed)}")
    if release_in(found.installed.get(order.client, "")) != order.release:
        raise UpgradeError(f"its package manager would not install Slurm {order.release}")
    for name in order.plugins:
        version = found.installed.get(name)
        if not version or offered_plugin(manager, name, version) != order.release:
            raise UpgradeError(f"no repository has a later {name}, built for Slurm {order.release}")
    replaced = [name for name in (*family, *order.plugins) if name in found.installed]
    if lost := manager.cannot_keep(replaced):
        raise UpgradeError(f"no repository still has {', '.join(lost)}, to go back to")
    return Choice(found.installed, replaced)


def _is_among(spec: str, name: str, missing: Sequence[str]) -> bool:
    return any(said == spec or said.partition(" ")[0] == name for said in missing)


def _release_of_older_jobs(folder: str) -> str:
    """A job keeps the slurmstepd that it started with."""
    progress = read_progress(folder)
    if not progress or not progress.upgraded_at:
        return ""
    ages = Run("ps -C slurmstepd -o etimes=,args= || true").answer().out
    # The one that keeps systemd's scope alive belongs to no job.
    seconds = [int(line.split()[0]) for line in ages.splitlines() if "infinity" not in line]
    began = time.time() - max(seconds, default=0)
    return progress.upgraded_from if seconds and began < progress.upgraded_at else ""


@dataclass(frozen=True)
class Outlook:
    objection: str = ""
    # The release of jobs that began before the host's last upgrade, and still run.
    older_jobs: str = ""


@dataclass(frozen=True)
class RehearseUpgrade(Question[Outlook]):
    installer: str
    release: str
    client: str
    folder: str
    plugins: tuple[str, ...]
    # The path and text of the package manager's settings that the same run writes first.
    settings: tuple[tuple[str, str], ...]

    def time_limit(self) -> float:
        return 900.0

    def answer(self) -> Outlook:
        order = Order(self.release, self.installer, self.client, self.folder, plugins=self.plugins)
        with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as folder:
            try:
                choose(MANAGERS[self.installer](Path(folder), dict(self.settings)), order)
            except UpgradeError as error:
                return Outlook(str(error))
        return Outlook(older_jobs=_release_of_older_jobs(self.folder))


@dataclass(frozen=True)
class OfferedPlugin(Question[str]):
    """The release of Slurm that a package's plugin was compiled for. Empty if there is no package."""

    installer: str
    package: str
    settings: tuple[tuple[str, str], ...]

    def time_limit(self) -> float:
        return 900.0

    def answer(self) -> str:
        with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as folder:
            manager = MANAGERS[self.installer](Path(folder), dict(self.settings))
            if version := manager.install([self.package]).installed.get(self.package):
                return offered_plugin(manager, self.package, version) or "unknown"
        return ""
