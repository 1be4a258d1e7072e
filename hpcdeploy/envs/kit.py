"""What it takes to install a lock where there is no network.

One shell script installs a lock: on hosts, in `image build`, in the definition and in the
Dockerfile. They cannot then disagree, and a base needs no Python. It runs micromamba, which is one
file and is pinned by the lock.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent import install_environment
from hpcdeploy.envs import lockfile
from hpcdeploy.envs.lockfile import INSTALLER, Lock, Locked
from hpcdeploy.envs.solve import install_order
from hpcdeploy.remote import packer
from hpcdeploy.state.resources import Download


@dataclass(frozen=True)
class Kit:
    installer: Download
    conda: list[Locked]
    wheels: list[Locked]

    @property
    def packages(self) -> list[Locked]:
        return [*self.conda, *self.wheels]

    @property
    def version(self) -> str:
        return lockfile.digest(self.packages)

    @property
    def downloads(self) -> tuple[Download, ...]:
        return (self.installer, *(entry.download for entry in self.packages))

    def files(self) -> dict[str, str]:
        """install.sh, and what it reads."""
        return {
            "install.sh": Path(__file__).with_name("install.sh").read_text("utf-8"),
            "conda.txt": "".join(f"{entry.file_name}\n" for entry in self.conda),
            "wheels.txt": "".join(f"{entry.file_name}\n" for entry in self.wheels),
        }

    def host_files(self, smoke: Sequence[str]) -> dict[str, str]:
        """Those, and install.py, which verifies the packages first and runs the smoke tests after."""
        tests = smoke_files(smoke)
        digests = {download.name: download.sha256 for download in self.downloads}
        manifest = {"installer": self.installer.name, "sha256": digests, "smoke": list(tests)}
        return {
            "install.py": packer.source(install_environment.__name__),
            "manifest.json": json.dumps(manifest, indent=1) + "\n",
            **self.files(),
            **tests,
        }


def kit(lock: Lock, platform: str) -> Kit:
    installer = next(
        entry for entry in lock.packages(platform, INSTALLER) if entry.name == "micromamba"
    )
    return Kit(installer.download, install_order(lock.packages(platform)), lock.wheels(platform))


def smoke_files(programs: Sequence[str]) -> dict[str, str]:
    return {f"smoke_{index}.py": source for index, source in enumerate(programs)}
