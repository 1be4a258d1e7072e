"""Installs locked packages into this machine's cache, as tools or to build against."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcdeploy.agent import install_environment
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.envs import cache, request
from hpcdeploy.envs.kit import Kit
from hpcdeploy.state.progress import Progress


def installed(contents: Kit, kind: str, progress: Progress) -> Path:
    """Its prefix, in the cache's folder of that kind. Only the first call installs."""
    prefix = cache.folder() / kind / contents.version
    if (prefix / install_environment.MARKER).exists():
        return prefix
    cache.fetch_aloud(contents.downloads, progress)
    progress.doing(f"Installing {len(contents.packages)} packages")
    staging = prefix.with_name(f".{prefix.name}.{os.getpid()}")
    try:
        files = {download.name: cache.path_of(download) for download in contents.downloads}
        stage(staging, contents.host_files(()), files)
        command = [sys.executable, "-I", str(staging / "install.py"), str(prefix)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if done.returncode:
        message = f"Installing into {prefix} failed: {done.stderr.strip()}"
        raise Failure(Problem("install", message, "Check the free space."))
    return prefix


def require_platform(platforms: Sequence[str]) -> str:
    """This machine's, which has to be one of them."""
    own = request.PLATFORMS.get(platform.machine()) if sys.platform == "linux" else None
    if not own or own not in platforms:
        message = (
            f"This needs {' or '.join(platforms)}, "
            f"and the machine is {sys.platform} on {platform.machine()}."
        )
        raise Failure(
            Problem("platform", message, "Run it on such a machine: a login host, or CI.")
        )
    return own


def stage(folder: Path, texts: Mapping[str, str], files: Mapping[str, Path]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Never through a link that a base has left there.
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text(text, "utf-8")
    for name, source in files.items():
        if source.stat().st_dev == folder.stat().st_dev and os.access(source, os.W_OK):
            os.link(source, folder / name)
        else:
            shutil.copyfile(source, folder / name)
