"""Builds wheels from source, once, against the locked environment and for the hosts' glibc."""

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.envs import cache, local, request, sources, uv, wheels
from hpcdeploy.envs.kit import Kit, install_order, kit
from hpcdeploy.envs.lockfile import Lock, Locked
from hpcdeploy.envs.readers.requirements import Pip
from hpcdeploy.envs.request import Request, Target
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.text import read_text
from hpcdeploy.state.progress import Progress
from hpcdeploy.state.resources import Download

_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx", ".rs")
_DEFAULT = {
    "requires": ["setuptools", "wheel"],
    "build-backend": "setuptools.build_meta:__legacy__",
}
# Calls a hook of the project's back end, as PEP 517 describes.
_HOOK = """\
import functools, importlib, json, sys
system, hook, answer, *arguments = json.loads(sys.argv[1])
sys.path[:0] = system.get("backend-path", [])
module, _, inside = system["build-backend"].partition(":")
backend = functools.reduce(getattr, filter(None, inside.split(".")), importlib.import_module(module))
with open(answer, "w") as file:
    json.dump(getattr(backend, hook, lambda: [])(*arguments), file)
"""
_REMEDY = "Add what it needs to `packages`, or take the package from conda."


def for_downloads(
    cluster: Cluster, locked: Mapping[str, Lock], needed: Iterable[Download], progress: Progress
) -> None:
    """Builds those of these downloads that are built, and are not in the cache."""
    lacking = set(cache.lacking(download for download in needed if download.is_built))
    for name, lock in locked.items() if lacking else ():
        wanted = request.request(cluster, name)
        for target in (target for target in wanted.targets if target.has_hosts):
            if not lacking.isdisjoint((contents := kit(lock, target.platform)).downloads):
                build(contents, wanted, progress)


def build(contents: Kit, wanted: Request, progress: Progress) -> None:
    for entry in contents.sources:
        if (file := cache.path_of(contents.download(entry))).exists():
            continue
        local.require_platform([entry.platform])
        progress.say(f"Building {entry.name} {entry.version} from source")
        prefix = local.installed(contents.without_sources, "builds", progress)
        with tempfile.TemporaryDirectory(prefix=".work-", dir=prefix.parent) as work:
            wheel = _Build(entry, contents, wanted, prefix, Path(work), progress).run()
            file.parent.mkdir(parents=True, exist_ok=True)
            wheel.replace(file)


def interpreter(
    installer: Sequence[Locked], conda: list[Locked], wanted: Request, progress: Progress
) -> Path:
    """A Python that sees conda's packages and setuptools, to read a source's metadata with."""
    local.require_platform([conda[0].platform])
    (micromamba,) = (entry for entry in installer if entry.name == "micromamba")
    prefix = local.installed(Kit(micromamba.download, install_order(conda), []), "builds", progress)
    venv = prefix.with_name(f"{prefix.name}.venv")
    shutil.rmtree(venv, ignore_errors=True)
    _venv(prefix, venv)
    _install(venv, ["setuptools", "wheel", "packaging", "psutil"], wanted.pip)
    return venv / "bin/python"


def _uv(arguments: Sequence[str | Path], folder: Path) -> None:
    if (done := uv.run(arguments, folder)).returncode:
        message = f"The tools for a build cannot be had:\n{cache.without_credentials(done.stderr)}"
        raise Failure(Problem("build", message, cache.NETWORK_REMEDY))


def _venv(prefix: Path, venv: Path) -> None:
    _uv(["venv", "--system-site-packages", f"--python={prefix}/bin/python", venv], venv.parent)


def _install(venv: Path, lines: Sequence[str], pip: Pip) -> None:
    if lines:
        (venv / "wanted.txt").write_text("\n".join(lines), "utf-8")
        flags = [f"--python={venv}/bin/python", "--requirements=wanted.txt", *uv.index_flags(pip)]
        _uv(["pip", "install", *flags], venv)


class _Build:
    def __init__(
        self,
        entry: Locked,
        contents: Kit,
        wanted: Request,
        prefix: Path,
        work: Path,
        progress: Progress,
    ) -> None:
        self._entry = entry
        self._contents = contents
        self._wanted = wanted
        self._work = work
        self._progress = progress
        self._prefixes = [prefix]
        self._source = sources.unpack(entry, work / "source", wanted.ignored)
        project = self._source / "pyproject.toml"
        given = tomllib.loads(read_text(project)) if project.exists() else {}
        self._system = _DEFAULT | given.get("build-system", {})

    def run(self) -> Path:
        _venv(self._prefixes[0], self._work / "venv")
        if any(path.suffix in _COMPILED for path in self._source.rglob("*")):
            self._prefixes.insert(0, self._compilers())
        self._provide(self._system["requires"])
        self._provide(self._hook("get_requires_for_build_wheel"))
        return self._work / str(self._hook("build_wheel", str(self._work)))

    def _provide(self, lines: Iterable[str]) -> None:
        """What the environment has is used, so that an extension fits its framework."""
        versions = wheels.provided(self._contents.conda)
        versions |= {entry.name: entry.version for entry in self._contents.without_sources.wheels}

        def lacks(line: str) -> bool:
            wanted = Requirement(line)
            version = versions.get(canonicalize_name(wanted.name))
            return not version or not wanted.specifier.contains(version, prereleases=True)

        _install(self._work / "venv", list(filter(lacks, lines)), self._wanted.pip)

    def _compilers(self) -> Path:
        """This machine's own would link against its glibc, which may be newer than the hosts'."""
        from hpcdeploy.envs.solve import solve

        own, glibc = self._entry.platform, self._contents.glibc or "2.28"
        runtime = next((e.version for e in self._contents.conda if e.name == "libgcc"), "99")
        specs = (f"gxx_{own} <={runtime}", f"sysroot_{own} <={glibc}")
        target = Target(own, platform.libc_ver()[1] or glibc, (), specs)
        wanted = replace(self._wanted, targets=(target,), origins={}, pip=Pip())
        return local.installed(kit(solve(wanted, self._progress)[0], own), "builds", self._progress)

    def _hook(self, name: str, *arguments: str) -> list[str]:
        answer = self._work / "answer.json"
        activate = "".join(
            f'. "${n}/etc/hpcdeploy/variables.sh"; ' for n in range(3, 3 + len(self._prefixes))
        )
        script = f'{activate}PATH=$1/bin:$PATH; exec python -c "$0" "$2"'
        order = json.dumps([self._system, name, str(answer), *arguments])
        # A build runs other people's code, which has no need of this shell's tokens.
        kept = re.compile(r"HOME|TMPDIR|(?i:\w+_proxy)|SSL_CERT_\w+")
        variables = {key: value for key, value in os.environ.items() if kept.fullmatch(key)}
        variables |= {
            "PATH": "/usr/bin:/bin",
            "LC_ALL": "C.UTF-8",
            "SOURCE_DATE_EPOCH": "1700000000",
        }
        done = subprocess.run(
            ["sh", "-ec", script, _HOOK, self._work / "venv", order, *self._prefixes],
            cwd=self._source,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            message = (
                f"{self._entry.name} {self._entry.version} does not build:\n{done.stdout[-2500:]}"
            )
            raise Failure(Problem("build", message, _REMEDY))
        found: list[str] = json.loads(answer.read_text("utf-8"))
        return found
