"""What it takes to install a lock where there is no network.

One shell script installs a lock: on hosts, in `image build`, in the definition and in the
Dockerfile. They cannot then disagree, and a base needs no Python. It runs micromamba, which is one
file and is pinned by the lock.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from hpcdeploy.agent import install_environment
from hpcdeploy.envs import lockfile
from hpcdeploy.envs.lockfile import INSTALLER, Lock, Locked
from hpcdeploy.remote import packer
from hpcdeploy.state.resources import Download


@dataclass(frozen=True)
class Kit:
    installer: Download
    conda: list[Locked]
    # With the sources that wheels are built from.
    wheels: list[Locked]
    # What those are built for.
    glibc: str | None = None
    architectures: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    # The one of `wheels` that is the project's own code, and is not locked.
    project: Locked | None = None

    @property
    def packages(self) -> list[Locked]:
        return [*self.conda, *self.wheels]

    @property
    def version(self) -> str:
        digest = lockfile.digest(self.packages)
        if not self._build_settings:
            return digest
        return hashlib.sha256(f"{digest}{self._build_settings}".encode()).hexdigest()[:12]

    @property
    def _build_settings(self) -> str:
        if not self.sources or not (self.architectures or self.variables):
            return ""
        return json.dumps([self.architectures, self.variables], sort_keys=True)

    @property
    def downloads(self) -> tuple[Download, ...]:
        return (self.installer, *map(self.download, self.packages))

    @property
    def sources(self) -> list[Locked]:
        return [entry for entry in self.wheels if entry.is_source]

    @property
    def without_sources(self) -> "Kit":
        """The environment that they are built against."""
        return Kit(self.installer, self.conda, [e for e in self.wheels if not e.is_source])

    @property
    def without_project(self) -> "Kit":
        locked = [entry for entry in self.wheels if entry is not self.project]
        return replace(self, wheels=locked, project=None)

    def download(self, entry: Locked) -> Download:
        """The file that installs a package."""
        if not entry.is_source:
            return entry.download
        inputs = f"{entry.name} {entry.hash.sha256} {self.without_sources.version} {self.glibc}"
        inputs += self._build_settings
        # A wheel's own name holds its tags, which only the build tells. install.sh gives it one.
        name = f"{entry.name.replace('-', '_')}-{entry.hash.sha256[:8]}.built"
        return Download(name, Download.BUILT, hashlib.sha256(inputs.encode()).hexdigest())

    def files(self) -> dict[str, str]:
        """install.sh, and what it reads."""
        return {
            "install.sh": Path(__file__).with_name("install.sh").read_text("utf-8"),
            "conda.txt": "".join(f"{entry.file_name}\n" for entry in self.conda),
            "wheels.txt": "".join(f"{self.download(entry).name}\n" for entry in self.wheels),
        }

    def local_files(self) -> dict[str, Download]:
        """What no server has: wheels of this machine, and those that it builds."""
        own = (entry for entry in self.wheels if entry.is_source or entry.path)
        return {download.name: download for download in map(self.download, own)}

    def host_files(self, smoke: Sequence[str]) -> dict[str, str]:
        """Those, and install.py, which verifies the packages first and runs the smoke tests after."""
        tests = smoke_files(smoke)
        digests = {d.name: d.sha256 for d in self.downloads if not d.is_built}
        manifest = {
            "installer": self.installer.name,
            "sha256": digests,
            "packages": {d.name: d.sha256 for d in self.downloads[1:]},
            "smoke": list(tests),
        }
        return {
            "install.py": packer.pack(install_environment.__name__)
            + "main(Path(__file__).parent, Path(sys.argv[1]), *sys.argv[2:])\n",
            "manifest.json": json.dumps(manifest, indent=1) + "\n",
            **self.files(),
            **tests,
        }


def kit(lock: Lock, platform: str) -> Kit:
    installer = next(
        entry for entry in lock.packages(platform, INSTALLER) if entry.name == "micromamba"
    )
    conda = install_order(lock.packages(platform))
    own = [lock.own.model_copy(update={"platform": platform})] if lock.own else []
    built_for = lock.adjustments(platform)
    return Kit(
        installer.download,
        conda,
        [*lock.wheels(platform), *own],
        built_for.glibc,
        built_for.architectures or (),
        # An earlier release's lock names no architectures. What was built for it stays valid.
        {} if built_for.architectures is None else lock.variables,
        own[0] if own else None,
    )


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


def smoke_files(programs: Sequence[str]) -> dict[str, str]:
    return {f"smoke_{index}.py": source for index, source in enumerate(programs)}
