"""Builds wheels from source, once, against the locked environment and for the hosts' glibc."""

import json
import os
import re
import subprocess
import tempfile
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.envs import cache, local, request, sources, toolchain, venvs, wheels
from hpcdeploy.envs.kit import Kit, kit
from hpcdeploy.envs.lockfile import Lock, Locked
from hpcdeploy.envs.request import Request
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.text import read_text
from hpcdeploy.state.progress import Progress
from hpcdeploy.state.resources import Download

_CUDA = {".cu", ".cuh"}
_COMPILED = {".c", ".cc", ".cpp", ".cxx", ".pyx", ".rs", *_CUDA}
_DEFAULT = {
    "requires": ["setuptools", "wheel"],
    "build-backend": "setuptools.build_meta:__legacy__",
}
# Calls a hook of the project's back end, as PEP 517 describes. The variables are set here, so that
# they outrank the compilers' activation scripts.
_HOOK = """\
import functools, importlib, json, os, sys
os.environ.update(json.loads(os.environ.pop("HPCDEPLOY_VARIABLES")))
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
        progress.say(f"Building {entry.name} {entry.version}".strip() + " from source")
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".work-", dir=cache.folder()) as work:
            wheel = _Build(entry, contents, wanted, Path(work, "pure"), progress).if_pure()
            wheel = wheel or _Build(entry, contents, wanted, Path(work, "full"), progress).run()
            wheel.replace(file)


class _Build:
    def __init__(
        self,
        entry: Locked,
        contents: Kit,
        wanted: Request,
        work: Path,
        progress: Progress,
    ) -> None:
        self._entry = entry
        self._contents = contents
        self._wanted = wanted
        self._work = work
        self._progress = progress
        # What the build runs in: the compilers, and the environment.
        self._prefixes: list[Path] = []
        self._variables = dict(wanted.variables)
        work.mkdir()
        self._source = sources.unpack(entry, work / "source", wanted.ignored)
        project = self._source / "pyproject.toml"
        given = tomllib.loads(read_text(project)) if project.exists() else {}
        self._system = _DEFAULT | given.get("build-system", {})
        self._suffixes = {path.suffix for path in self._source.rglob("*")}

    def if_pure(self) -> Path | None:
        """A folder of plain Python gives the same wheel anywhere, so it needs no environment."""
        if self._suffixes & _COMPILED or not (self._entry.path and self._entry.path.is_dir()):
            return None
        venvs.create(self._work / "venv", None)
        try:
            wheel = self._wheel()
        except Failure:
            # Its setup.py may import one of the environment's packages, or need its Python.
            return None
        return wheel if wheel.name.endswith("py3-none-any.whl") else None

    def run(self) -> Path:
        local.require_platform([self._entry.platform])
        prefix = local.installed(self._contents.without_sources, "builds", self._progress)
        self._prefixes = [prefix]
        venvs.create(self._work / "venv", prefix)
        if self._suffixes & _COMPILED:
            with_cuda = bool(self._suffixes & _CUDA)
            compilers = toolchain.compilers(self._contents, self._wanted, with_cuda, self._progress)
            self._prefixes.insert(0, compilers)
            cuda = toolchain.cuda_variables(compilers, prefix, self._contents, self._work / "cuda")
            self._variables = cuda | self._variables
        return self._wheel()

    def _wheel(self) -> Path:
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

        needed = list(filter(lacks, lines) if self._prefixes else lines)
        venvs.install(self._work / "venv", needed, self._wanted.pip)

    def _hook(self, name: str, *arguments: str) -> list[str]:
        answer = self._work / "answer.json"
        activate = "".join(
            f'. "${n}/etc/hpcdeploy/variables.sh"; ' for n in range(3, 3 + len(self._prefixes))
        )
        script = f'{activate}PATH=$1/bin:${{1%/*}}/cuda/bin:$PATH; exec python -c "$0" "$2"'
        order = json.dumps([self._system, name, str(answer), *arguments])
        # A build runs other people's code, which has no need of this shell's tokens.
        kept = re.compile(r"HOME|TMPDIR|(?i:\w+_proxy)|SSL_CERT_\w+")
        variables = {key: value for key, value in os.environ.items() if kept.fullmatch(key)}
        variables |= {
            "PATH": "/usr/bin:/bin",
            "LC_ALL": "C.UTF-8",
            "SOURCE_DATE_EPOCH": "1700000000",
            # Not as an argument, which other users could read.
            "HPCDEPLOY_VARIABLES": json.dumps(self._variables),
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
