"""Resolves pip's packages with uv, on top of what conda provides.

uv sees each of conda's Python packages as an empty wheel of the same version. It therefore holds
requirements to those versions, and never goes after PyPI's own build of one, nor after the CUDA
wheels that such a build would bring.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from hpcdeploy import catalog
from hpcdeploy.agent.problems import BadInput, Failure, Problem
from hpcdeploy.envs import cache
from hpcdeploy.envs.audit import FRAMEWORKS
from hpcdeploy.envs.lockfile import Hashes, Locked
from hpcdeploy.envs.request import Request, Target, package_name
from hpcdeploy.spec.double_pins import pypi_name
from hpcdeploy.spec.requirements import Pip, PipRequirement

# The manylinux levels that uv knows.
_MANYLINUX = (17, 28, *range(31, 41))
_SOURCES = ("--index-url", "--extra-index-url", "--find-links", "--no-index")
_STAND_IN_FILES = ("METADATA", "WHEEL", "RECORD")
_ONLY_WHEELS = (
    "Take it from conda under `packages`, or build a wheel and name its folder with `--find-links`."
)


def asked(pip: Pip) -> str:
    """A digest of what a lock cannot show: which packages and extras were asked for, and from
    where.
    """
    names = sorted(
        f"{r.name}{sorted(Requirement(r.text).extras)}{r.url}{Requirement(r.text).marker}"
        if r.name
        else r.text
        for r in pip.requirements
    )
    # A folder's path depends on where the repository was cloned.
    options = [(o.flag, re.sub("^/.*/", "", o.value or "")) for o in pip.options]
    return hashlib.sha256(json.dumps([names, options]).encode()).hexdigest()[:16]


def provided(packages: Sequence[Locked]) -> dict[str, str]:
    """The versions of conda's Python packages, under PyPI's names."""
    found: dict[str, str] = {}
    for entry in packages:
        if "python" in entry.dependencies or entry.name in FRAMEWORKS:
            try:
                name = FRAMEWORKS.get(entry.name) or pypi_name(entry.name)
                found[name] = str(Version(entry.version))
            except InvalidVersion:
                continue
    return found


def unmet(
    pip: Pip, target: Target, packages: Sequence[Locked], wheels: Sequence[Locked]
) -> Iterator[str]:
    """What the locked wheels no longer satisfy."""
    python = _python(packages)
    versions = provided(packages) | {entry.name: entry.version for entry in wheels}
    for line in (*pip.requirements, *pip.constraints):
        if not line.name or not (wanted := _applying(line, target, python)):
            continue
        if line.name not in versions and line in pip.constraints:
            continue
        if line.name not in versions or not wanted.specifier.contains(
            versions[line.name], prereleases=True
        ):
            yield f"it does not satisfy {line.text!r}"
        elif _has_other_hash(line, wheels):
            yield f"its {line.name} has none of the hashes that are given"
    ranks = _ranks(target, python)
    for entry in wheels:
        if _rank(entry.file_name, ranks) is None:
            yield f"the hosts cannot run {entry.file_name}"


def resolve(
    request: Request, target: Target, packages: Sequence[Locked], keep: Sequence[Locked]
) -> tuple[list[Locked], int]:
    """The wheels, and their size.

    Those in `keep` stay at their version unless something forces them to move.
    """
    from_conda, python = provided(packages), _python(packages)
    if problems := list(_refusals(request.pip, from_conda)):
        raise BadInput(*problems)
    if problems := list(_other_versions(request, target, python, from_conda)):
        raise BadInput(*problems)
    stand_ins = set(from_conda)
    while True:
        with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as folder:
            pins = [
                _stand_in(Path(folder), n, v) if n in stand_ins else f"{n}=={v}"
                for n, v in from_conda.items()
            ]
            found, said = _compile(Path(folder), request, target, python, pins, keep)
        # Only the real package knows what its extras need.
        with_extras = stand_ins & set(
            re.findall(r"package `([\w.-]+)[^`]*` does not have an extra", said)
        )
        if not with_extras:
            break
        stand_ins -= with_extras
    ranks = _ranks(target, python)
    chosen = [
        _entry(request, target, package, ranks)
        for package in found
        if package["name"] not in from_conda
    ]
    return [entry for entry, _ in chosen], sum(size for _, size in chosen)


def _refusals(pip: Pip, from_conda: Mapping[str, str]) -> Iterator[Problem]:
    for option in pip.options:
        if option.flag == "--no-binary" and option.value != ":none:":
            yield option.place.problem(
                "unlockable", "This asks for a build, and hosts build nothing.", _ONLY_WHEELS
            )
    for line in pip.requirements:
        if line.url and not line.url.partition("#")[0].endswith(".whl"):
            yield line.place.problem(
                "unlockable", f"{line.url} is not a wheel, and hosts build nothing.", _ONLY_WHEELS
            )
        elif (
            line.name and line.name in from_conda and (line.url or line.name in FRAMEWORKS.values())
        ):
            message = f"pip's {line.name} would replace conda's {from_conda[line.name]}."
            yield line.place.problem(
                "audit", message, "Remove it from `pip`, and pin it under `packages` if need be."
            )


def _other_versions(
    request: Request, target: Target, python: str, from_conda: Mapping[str, str]
) -> Iterator[Problem]:
    """pip's lines that ask for another version of a package than conda has chosen."""
    for line in request.pip.requirements:
        version = from_conda.get(line.name or "")
        if not version or not (wanted := _applying(line, target, python)):
            continue
        if wanted.specifier.contains(version, prereleases=True):
            continue
        specs = [spec for spec in target.specs if pypi_name(package_name(spec)) == line.name]
        cause = "another package needs"
        if specs:
            cause = f"{specs[0]!r} ({request.origins[specs[0]]}) brings"
        message = (
            f"pip's {line.text!r} conflicts with conda's {line.name} {version}, which {cause}."
        )
        remedy = "Remove it from `pip`, and pin the version that you need under conda."
        yield line.place.problem("conflict", message, remedy)


def _stand_in(folder: Path, name: str, version: str) -> str:
    stem = f"{name.replace('-', '_')}-{version}"
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(
            f"{stem}.dist-info/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        )
        wheel.writestr(
            f"{stem}.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        wheel.writestr(
            f"{stem}.dist-info/RECORD",
            "".join(f"{stem}.dist-info/{f},,\n" for f in _STAND_IN_FILES),
        )
    return f"{name} @ {path.as_uri()}"


def _compile(
    folder: Path,
    request: Request,
    target: Target,
    python: str,
    pins: list[str],
    keep: Sequence[Locked],
) -> tuple[list[dict[str, Any]], str]:
    pip, output = request.pip, folder / "pylock.toml"
    (folder / "wanted.txt").write_text("\n".join(line.text for line in pip.requirements), "utf-8")
    (folder / "pins.txt").write_text(
        "\n".join([*pins, *(line.text for line in pip.constraints)]), "utf-8"
    )
    # uv prefers the versions that it finds in its output file.
    kept = (
        f"[[packages]]\nname = {json.dumps(e.name)}\nversion = {json.dumps(e.version)}\n"
        for e in keep
    )
    output.write_text(
        'lock-version = "1.0"\ncreated-by = "uv"\n' + ("".join(kept) or "packages = []\n"), "utf-8"
    )
    manylinux = max(level for level in _MANYLINUX if (2, level) <= catalog.version(target.glibc))
    command = [
        find_uv_bin(),
        "pip",
        "compile",
        "wanted.txt",
        "--constraints=pins.txt",
        f"--output-file={output.name}",
    ]
    command += [
        f"--python-version={python}",
        f"--python-platform={target.arch}-manylinux_2_{manylinux}",
    ]
    command += [
        f"--python={sys.executable}",
        "--no-python-downloads",
        "--no-build",
        "--generate-hashes",
    ]
    command += [
        "--system-certs",
        "--no-progress",
        "--color=never",
        f"--cache-dir={cache.folder() / 'uv'}",
    ]
    mirrors = _mirrors()
    for option in pip.options:
        if option.flag in _SOURCES:
            command.append(
                f"{option.flag}={_moved(option.value, mirrors)}" if option.value else option.flag
            )
        elif option.flag == "--pre":
            command.append("--prerelease=allow")
    environment = os.environ | cache.proxy_variables() | {"UV_NO_WRAP": "1"}
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise _failure(request, done.stderr, folder)
    return tomllib.loads(output.read_text("utf-8"))["packages"], done.stderr


def _failure(request: Request, said: str, folder: Path) -> Failure:
    said = "\n".join(
        line for line in said.splitlines() if not line.startswith("warning: The requested Python")
    )
    said = re.sub(rf" @ {re.escape(folder.as_uri())}/[\w.]+-([^-]+)-\S+\.whl", r"==\1", said)
    said = cache.without_credentials(said).strip()
    if "No solution found" not in said:
        message = f"Cannot read the pip packages of {request.name}:\n{said}"
        return Failure(Problem("index", message, cache.NETWORK_REMEDY))
    lines = request.pip.requirements
    line = next(
        (line for line in lines if line.name and re.search(rf"require\b.*\b{line.name}\b", said)),
        lines[0],
    )
    remedy = "Loosen it, or put the version that it needs of a conda package under `packages`."
    if re.search("no usable wheels|building from source is disabled", said):
        remedy = _ONLY_WHEELS
    message = f"The pip packages of {request.name} cannot be solved beside conda's.\n{said}"
    return BadInput(line.place.problem("unsolvable", message, remedy))


def _entry(
    request: Request, target: Target, package: dict[str, Any], ranks: Mapping[tags.Tag, int]
) -> tuple[Locked, int]:
    name, back = package["name"], {mirror: origin for origin, mirror in _mirrors().items()}
    usable = []
    for file in package.get("wheels") or [package.get("archive", {})]:
        url = file.get("url") or Path(file.get("path", "/")).as_uri()
        url = _moved(re.sub("(?<=://)[^/]*@|[?#].*", "", url), back)
        if (
            url.endswith(".whl")
            and (rank := _rank(url.rpartition("/")[2].replace("%2B", "+"), ranks)) is not None
        ):
            usable.append((rank, url, file.get("hashes", {}).get("sha256"), file.get("size", 0)))
    _, url, sha256, size = min(usable, default=(0, "", None, 0), key=lambda row: row[:2])
    if not sha256:
        message = f"pip's {name} has no wheel with a sha256 that the hosts can run."
        raise BadInput(request.origin.problem("unlockable", message, _ONLY_WHEELS))
    hashes = Hashes(sha256=sha256)
    entry = Locked(
        name=name,
        version=package["version"],
        manager="pip",
        platform=target.platform,
        url=url,
        hash=hashes,
    )
    for line in request.pip.requirements:
        if _has_other_hash(line, [entry]):
            message = f"{entry.file_name} has none of the hashes that are given."
            raise BadInput(
                line.place.problem(
                    "checksum", message, "Check the index, or add this wheel's hash."
                )
            )
    return entry, size


def _has_other_hash(line: PipRequirement, wheels: Sequence[Locked]) -> bool:
    own = [f"sha256:{entry.hash.sha256}" for entry in wheels if entry.name == line.name]
    return bool(line.hashes and own and own[0] not in line.hashes)


def _mirrors() -> dict[str, str]:
    return {
        f"{url.rstrip('/')}/": f"{to[0].rstrip('/')}/"
        for url, to in cache.settings().mirrors.items()
        if to
    }


def _moved(url: str, places: Mapping[str, str]) -> str:
    start = max((start for start in places if f"{url}/".startswith(start)), key=len, default=None)
    return places[start] + url[len(start) :] if start else url


def _python(packages: Sequence[Locked]) -> str:
    version = next((entry.version for entry in packages if entry.name == "python"), "3.0")
    return re.split("[a-z]", version)[0]


def _applying(line: PipRequirement, target: Target, python: str) -> Requirement | None:
    """The requirement, unless its marker rules the hosts out."""
    hosts = {
        "python_full_version": python,
        "python_version": ".".join(python.split(".")[:2]),
        "os_name": "posix",
    }
    hosts |= {"platform_machine": target.arch, "platform_system": "Linux", "sys_platform": "linux"}
    wanted = Requirement(line.text)
    return wanted if not wanted.marker or wanted.marker.evaluate(hosts) else None


def _ranks(target: Target, python: str) -> dict[tags.Tag, int]:
    """The tags of the wheels that the hosts can run, the best at 0."""
    version = catalog.version(python)[:2]
    short = f"cp{''.join(map(str, version))}"
    levels = [f"_2_{level}" for level in range(catalog.version(target.glibc)[1], 4, -1)]
    platforms = [
        *(f"manylinux{level}_{target.arch}" for level in (*levels, 2014, 2010, 1)),
        f"linux_{target.arch}",
    ]
    ordered = [
        *tags.cpython_tags(version, [short], platforms),
        *tags.compatible_tags(version, short, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(ordered)}


def _rank(file_name: str, ranks: Mapping[tags.Tag, int]) -> int | None:
    return min(
        (ranks[tag] for tag in parse_wheel_filename(file_name)[3] if tag in ranks), default=None
    )
