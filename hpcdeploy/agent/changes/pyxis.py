"""Whether the installed Pyxis suits the host's Slurm. If not, every job would fail to start."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from hpcdeploy.agent.changes.steps import Refused, Step, call
from hpcdeploy.agent.schedulers.slurm_plugin import built_for


def suits(plugin: str, declared: str, ask_version: list[str]) -> Iterable[Step]:
    """Before an upgrade, the Slurm that the host has is not yet the declared one."""
    if Path(plugin).exists():
        release = built_for(Path(plugin).read_bytes())
        has = call(*ask_version).stdout
        if release != declared and not (release and has.startswith(release)):
            raise Refused(f"its Pyxis was built for Slurm {release or 'unknown'}, not {declared}")
    return ()
