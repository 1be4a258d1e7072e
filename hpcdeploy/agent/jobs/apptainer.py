"""Finds Apptainer on a login host, or fetches one into the user's cache.

The one that is fetched is not setuid, and can do nothing that the user could not do already.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path

from hpcdeploy.agent.jobs.site import JobSite, cache_folder, usage
from hpcdeploy.base.log import running
from hpcdeploy.base.problems import Failure, Problem

# libfuse keeps out libfuse3, with whose release 3.18 programs in an image hang.
_PACKAGES = ("apptainer >=1.4", "squashfs-tools >=4.6", "libfuse >=3.10")
_INSTALLER = "micromamba-2.9.0-0.tar.bz2"
# By architecture: the folder of a channel, and the installer's sha256.
_PLATFORMS = {
    "x86_64": ("linux-64", "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd"),
    "aarch64": (
        "linux-aarch64",
        "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f",
    ),
}
_PATIENCE_SECONDS = 20
# Below /proc/sys, each with the value that keeps users from making namespaces.
_RESTRICTIONS = {
    "kernel/apparmor_restrict_unprivileged_userns": "1",
    "kernel/unprivileged_userns_clone": "0",
    "user/max_user_namespaces": "0",
}
_ASK_ADMIN = "Ask the admin to add `images: {}` to the cluster file."


def in_cache() -> Path:
    return cache_folder() / "apptainer" / platform.machine() / "bin/apptainer"


def program(site: JobSite) -> str:
    """The site's, the one on PATH, or else one that `fetch` may have yet to bring."""
    if site.apptainer_hosts:
        return f"{site.prefix}/bin/apptainer"
    return shutil.which("apptainer") or str(in_cache())


def check_for_jobs(site: JobSite, settings: Path = Path("/proc/sys")) -> None:
    """This host's settings stand for those of the job's hosts."""
    found = program(site)
    is_installed = site.apptainer_hosts or found.startswith("/usr/")
    is_fetched = found == str(in_cache())
    if site.shared and not is_installed and not site.shares(found):
        action = "Set XDG_CACHE_HOME to a folder" if is_fetched else "Install Apptainer"
        remedy = f"{action} below {' or '.join(site.shared)}."
        raise usage(f"The job's hosts cannot see {found}.", remedy)
    for name, forbidding in _RESTRICTIONS.items() if is_fetched else ():
        with contextlib.suppress(OSError):
            if (settings / name).read_text().strip() == forbidding:
                message = (
                    f"{site.cluster} has no Apptainer, and one of your own could not run: "
                    f"{name.replace('/', '.')} is {forbidding}."
                )
                raise usage(message, _ASK_ADMIN)


def fetch(site: JobSite) -> str:
    """Gives the program. It does nothing if that is there."""
    launcher = in_cache()
    if (found := program(site)) != str(launcher) or launcher.exists():
        return found
    if not site.channels or platform.machine() not in _PLATFORMS:
        raise usage(f"{site.cluster} has no Apptainer, and no channel to get one from.", _ASK_ADMIN)
    print(f"Fetching Apptainer into {launcher.parents[1]}", file=sys.stderr, flush=True)
    launcher.parent.mkdir(parents=True, exist_ok=True)
    # An environment cannot be moved. With a folder each, two commands at once need no lock.
    folder = Path(tempfile.mkdtemp(prefix="install-", dir=launcher.parents[1]))
    try:
        _install(site, folder / "env")
        _write_programs(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / "apptainer").replace(launcher)
    return found


def _failure(why: str) -> Failure:
    remedy = f"{_ASK_ADMIN[:-1]}, or set HTTPS_PROXY."
    return Failure(Problem("download", f"Cannot fetch Apptainer: {why}.", remedy))


def _installer(site: JobSite) -> bytes:
    """From the first channel that has it."""
    folder, sha256 = _PLATFORMS[platform.machine()]
    for channel in site.channels:
        url = f"{channel}/{folder}/{_INSTALLER}"
        try:
            with urllib.request.urlopen(url, timeout=_PATIENCE_SECONDS) as response:
                archive = response.read()
        except (OSError, HTTPException) as error:
            why = f"{url}: {getattr(error, 'reason', error)}"
            continue
        if hashlib.sha256(archive).hexdigest() == sha256:
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                member = files.extractfile("bin/micromamba")
                assert member
                return member.read()
        why = f"{url} has the wrong sha256"
    raise _failure(why)


def _install(site: JobSite, prefix: Path) -> None:
    with tempfile.TemporaryDirectory(dir=prefix.parent) as work:
        installer = Path(work, "micromamba")
        installer.write_bytes(_installer(site))
        installer.chmod(0o700)
        words = [str(installer), "create", "--yes", "--quiet", "--root-prefix", work]
        words += ["--prefix", str(prefix), "--override-channels"]
        words += [word for channel in site.channels for word in ("--channel", channel)]
        with running([*words, *_PACKAGES]):
            done = subprocess.run([*words, *_PACKAGES], input=b"", stdout=2)
    if done.returncode:
        raise _failure(f"micromamba ended with exit code {done.returncode}")


def _write_programs(folder: Path) -> None:
    real, wrappers = folder / "env/bin", folder / "libexec"
    wrappers.mkdir()
    path = shlex.quote(f"{wrappers}:{real}")
    scripts = {folder / "apptainer": f"PATH={path}:$PATH"}
    # They serve an image's files, and must outlive the signal that tells a job to save.
    for name in ("squashfuse_ll", "fuse-overlayfs"):
        scripts[wrappers / name] = "trap '' TERM USR1 USR2"
    for file, first in scripts.items():
        file.write_text(f'#!/bin/sh\n{first}\nexec {shlex.quote(str(real / file.name))} "$@"\n')
        file.chmod(0o755)
