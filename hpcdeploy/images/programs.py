"""Finds Apptainer or gets it from a conda channel, and runs it.

Apptainer has a lock of its own, because mksquashfs's version decides an image's bytes, and hosts
need Apptainer where their system has no package. It is called directly: spython cannot push, sign
or verify, hides progress and does not raise.
"""

import os
import platform
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.agent import install_environment
from hpcdeploy.base.log import running
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.envs import cache, local, request
from hpcdeploy.envs.kit import kit
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.envs.solve import solve
from hpcdeploy.spec.text import Place
from hpcdeploy.state.progress import Progress

_LINES_KEPT = 25
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NO_NAMESPACES = re.compile("user namespace|setgroups|uid_map", re.IGNORECASE)
_NAMESPACE_REMEDY = (
    "Apptainer needs user namespaces. "
    "On Ubuntu 24.04 and later, install the system's own Apptainer, or allow them "
    "with `sysctl kernel.apparmor_restrict_unprivileged_userns=0`. "
    "A container needs to be privileged."
)


@dataclass(frozen=True)
class Program:
    path: Path
    progress: Progress
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    # Apptainer offers the login in its variables to any registry.
    logs_in: bool = True

    def run(self, arguments: Sequence[str | Path], doing: str, remedy: str) -> str:
        """Shows each line as it comes, from either stream, and gives back the last ones."""
        # What the caller's shell binds, sets or overlays for its own containers has no place in a
        # build.
        settings = "AUTH|CACHEDIR|CONFIGDIR|TMPDIR" + ("|DOCKER_" if self.logs_in else "")
        kept = re.compile(f"(?!APPTAINER|SINGULARITY)|APPTAINER_({settings})")
        environment = {
            "APPTAINER_CACHEDIR": str(cache.folder() / "apptainer"),
            **cache.proxy_variables(),
        }
        environment |= {name: value for name, value in os.environ.items() if kept.match(name)}
        environment |= {
            "PATH": f"{self.path.parent}:{os.environ.get('PATH', os.defpath)}",
            **self.variables,
        }
        last: deque[str] = deque(maxlen=_LINES_KEPT)
        self.progress.doing(doing)
        with (
            running([self.path, *arguments]),
            subprocess.Popen(
                [self.path, *arguments],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                umask=0o022,
            ) as process,
        ):
            try:
                for line in filter(None, map(str.strip, process.stdout or ())):
                    line = _COLOUR.sub("", line)
                    last.append(cache.without_credentials(line)[:1000])
                    # mksquashfs prints bare percentages.
                    self.progress.doing(f"{doing}: {last[-1]}{'%' if line.isdecimal() else ''}")
            except BaseException:
                process.terminate()
                raise
        said = "\n".join(last)
        if process.returncode:
            lines = "".join(f"\n    {line}" for line in last if not line.isdecimal())
            remedy = _NAMESPACE_REMEDY if _NO_NAMESPACES.search(said) else remedy
            raise Failure(
                Problem("image", f"{doing} failed with status {process.returncode}:{lines}", remedy)
            )
        return said


def installed(lock: Lock, progress: Progress) -> Path:
    """The folder with the programs of that lock."""
    contents = kit(lock, local.require_platform(lock.metadata.platforms))
    return local.installed(contents, "tools", progress) / "bin"


def apptainer(progress: Progress, lock: Lock | None = None, sites: str | None = None) -> Program:
    """This machine's own, the site's, that of the lock, or any from conda-forge."""
    if found := shutil.which("apptainer") or (sites and shutil.which(sites)):
        return Program(Path(found).absolute(), progress)
    if not lock:
        if earlier := sorted((cache.folder() / "tools").glob(f"*/{install_environment.MARKER}")):
            return Program(earlier[0].parents[2] / "bin/apptainer", progress)
        progress.say("Getting Apptainer from conda-forge")
        arch = platform.machine() if platform.machine() in request.PLATFORMS else "x86_64"
        origin = request.Origin(Place("apptainer"))
        lock, _ = solve(request.tools_request(origin, ("conda-forge",), [arch]), progress)
    return Program(installed(lock, progress) / "apptainer", progress)
