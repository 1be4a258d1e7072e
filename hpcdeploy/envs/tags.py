"""Which wheels and which of pip's lines suit a platform."""

import re
from collections.abc import Mapping, Sequence

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from hpcdeploy import catalog
from hpcdeploy.envs.lockfile import Locked
from hpcdeploy.envs.readers.requirements import PipRequirement
from hpcdeploy.envs.request import OLDEST_MACOS, Target

# The manylinux levels that uv knows.
_MANYLINUX = (17, 28, *range(31, 41))
# os_name, platform_system and sys_platform.
_MARKERS = {
    "linux": ("posix", "Linux", "linux"),
    "osx": ("posix", "Darwin", "darwin"),
    "win": ("nt", "Windows", "win32"),
}


def python_of(packages: Sequence[Locked]) -> str:
    version = next((entry.version for entry in packages if entry.name == "python"), "3.0")
    return re.split("[a-z]", version)[0]


def _machine(target: Target) -> str:
    return {"win-64": "AMD64", "osx-arm64": "arm64"}.get(target.platform, target.arch)


def uv_platform(target: Target) -> str:
    if target.system == "linux":
        level = max(level for level in _MANYLINUX if (2, level) <= catalog.version(target.glibc))
        return f"{target.arch}-manylinux_2_{level}"
    return f"{target.arch}-{'apple-darwin' if target.system == 'osx' else 'pc-windows-msvc'}"


def applying(line: PipRequirement, target: Target, python: str) -> Requirement | None:
    """The requirement, unless its marker rules the platform out."""
    facts = dict(
        zip(("os_name", "platform_system", "sys_platform"), _MARKERS[target.system], strict=True)
    )
    facts["platform_machine"] = _machine(target)
    facts["python_full_version"] = python
    facts["python_version"] = ".".join(python.split(".")[:2])
    wanted = line.parsed
    return wanted if not wanted.marker or wanted.marker.evaluate(facts) else None


def _platforms(target: Target) -> list[str]:
    if target.system == "win":
        return ["win_amd64"]
    if target.system == "osx":
        major, minor = catalog.version(OLDEST_MACOS)
        return list(tags.mac_platforms((major, minor), _machine(target)))
    levels = [f"_2_{level}" for level in range(catalog.version(target.glibc)[1], 4, -1)]
    named = [f"manylinux{level}_{target.arch}" for level in (*levels, 2014, 2010, 1)]
    return [*named, f"linux_{target.arch}"]


def ranks(target: Target, python: str) -> dict[tags.Tag, int]:
    """The tags of the wheels that run there, the best at 0."""
    version = catalog.version(python)[:2]
    short = f"cp{''.join(map(str, version))}"
    platforms = _platforms(target)
    ordered = [
        *tags.cpython_tags(version, [short], platforms),
        *tags.compatible_tags(version, short, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(ordered)}


def rank(file_name: str, known: Mapping[tags.Tag, int]) -> int | None:
    own = parse_wheel_filename(file_name)[3]
    return min((known[tag] for tag in own if tag in known), default=None)
