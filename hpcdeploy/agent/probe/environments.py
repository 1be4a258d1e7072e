"""The versions of environments on a host, and which of them its processes use."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent.probe.question import Question

_VERSION = r"[0-9a-f]{12}(?:-changed-[0-9]+)?"


@dataclass(frozen=True)
class Installed:
    name: str
    version: str
    time: float
    # Whether the module of its plain name loads it.
    current: bool
    packages: dict[str, str]


@dataclass(frozen=True)
class ListEnvironments(Question[list[Installed]]):
    prefix: str
    # The environment whose packages are wanted too.
    detailed: str = ""

    def answer(self) -> list[Installed]:
        found = []
        for marker in sorted(Path(self.prefix).glob("envs/*/*/etc/hpcdeploy/installed")):
            folder = marker.parents[2]
            if re.fullmatch(_VERSION, folder.name):
                name = folder.parent.name
                module = Path(self.prefix, "activate", name)
                current = module.exists() and f"/{folder.name}/" in module.read_text("utf-8")
                packages = _packages(folder) if name == self.detailed else {}
                found.append(
                    Installed(name, folder.name, marker.stat().st_mtime, current, packages)
                )
        return found


def _packages(folder: Path) -> dict[str, str]:
    found = {}
    for path in folder.glob("conda-meta/*.json"):
        name, version, _ = path.stem.rsplit("-", 2)
        found[name] = version
    for path in folder.glob("lib/python3.*/site-packages/*.dist-info/INSTALLER"):
        if path.read_text().strip() != "conda":
            name, _, version = path.parent.stem.partition("-")
            found.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(found.items()))


@dataclass(frozen=True)
class EnvironmentsInUse(Question[list[str]]):
    """As NAME/VERSION."""

    prefix: str

    def time_limit(self) -> float:
        return 120.0

    def answer(self) -> list[str]:
        roots = "|".join(re.escape(root) for root in {self.prefix, os.path.realpath(self.prefix)})
        pattern = re.compile(rf"(?:{roots})/envs/([\w.-]+/{_VERSION})")
        found: set[str] = set()
        for process in Path("/proc").glob("[0-9]*"):
            for name in ("environ", "maps"):
                with contextlib.suppress(OSError):
                    found.update(pattern.findall((process / name).read_text("utf-8", "replace")))
        return sorted(found)
