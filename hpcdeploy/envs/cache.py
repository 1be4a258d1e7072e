"""The admin's download cache.

Each package is fetched once, whatever the number of hosts and clusters.
"""

import asyncio
import atexit
import hashlib
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlparse
from urllib.request import getproxies

import rattler
from rattler.exceptions import ConfigError
from rattler.package_streaming import download_to_path

from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.state.progress import Progress
from hpcdeploy.state.resources import Download

NETWORK_REMEDY = (
    "Check this machine's network, or set a mirror or a proxy in ~/.config/hpcdeploy/config.toml."
)
_AT_ONCE = 6
_T = TypeVar("_T")


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "hpcdeploy"


def wait(work: Coroutine[Any, Any, _T]) -> _T:
    """Runs one of rattler's coroutines to its end."""
    atexit.unregister(_await_rattlers_threads)
    atexit.register(_await_rattlers_threads)
    return asyncio.run(work)


def _await_rattlers_threads() -> None:
    """One that has handed over its result may still be waiting for the interpreter's lock.

    If it gets there after Python has begun to shut down, the process aborts with exit code 134.
    """
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        # Unlike `threading`, this lists the threads that Python did not start.
        if sys._current_exceptions().keys() <= {thread.ident for thread in threading.enumerate()}:
            return
        time.sleep(0.005)


def settings() -> rattler.Config:
    """The machine's mirrors and proxies."""
    try:
        return rattler.Config.load_from_default_locations("hpcdeploy")
    except ConfigError as error:
        message = f"The mirror settings cannot be read: {without_credentials(str(error))}."
        raise BadInput(Problem("bad-settings", message, "Correct config.toml.")) from None


def proxy_variables() -> dict[str, str]:
    """The proxies of config.toml, for programs that read only their environment."""
    config = settings()
    exceptions = ",".join(config.proxy_non_proxy_hosts)
    found = {
        "HTTP_PROXY": config.proxy_http,
        "HTTPS_PROXY": config.proxy_https,
        "NO_PROXY": exceptions,
    }
    # As for rattler, the environment's own come first.
    return {} if getproxies() else {name: value for name, value in found.items() if value}


def path_of(download: Download) -> Path:
    return folder() / "packages" / download.cache_name


def plain_url(url: str) -> str:
    """Without a login. The user of an SSH address is none."""
    return re.sub("(?<=https://)[^/]*@|(?<=http://)[^/]*@", "", url)


def without_credentials(text: str) -> str:
    return re.sub(r"/t/[^/\s]+/", "/t/***/", re.sub(r"://[^/\s]*@", "://***@", text))


def fetch(downloads: Iterable[Download], report: Callable[[int, int], None]) -> None:
    """Bring what is missing or damaged. `report` gets the number done and the number needed."""
    packages = folder() / "packages"
    packages.mkdir(parents=True, exist_ok=True)
    missing = lacking(downloads)
    if unbuilt := [download.name for download in missing if download.is_built]:
        message = f"{unbuilt[0]} was built from source, and is not in this machine's cache."
        remedy = "Check out the cluster file and the locks of that time, and apply."
        raise Failure(Problem("download", message, remedy))

    async def fetch_all() -> None:
        client, slots = rattler.Client.from_config(settings()), asyncio.Semaphore(_AT_ONCE)
        for done, fetched in enumerate(
            asyncio.as_completed([_fetch(client, slots, d, packages) for d in missing]), 1
        ):
            await fetched
            report(done, len(missing))

    wait(fetch_all())


def lacking(downloads: Iterable[Download]) -> list[Download]:
    wanted = list(dict.fromkeys(downloads))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        intact = list(pool.map(is_intact, map(path_of, wanted), wanted))
    return [download for download, is_there in zip(wanted, intact, strict=True) if not is_there]


def fetch_aloud(downloads: Collection[Download], progress: Progress) -> None:
    progress.say(f"Fetching {len(downloads)} packages into {folder()}")
    fetch(downloads, lambda done, total: progress.doing(f"Downloaded {done} of {total} packages"))


async def _fetch(
    client: rattler.Client, slots: asyncio.Semaphore, download: Download, packages: Path
) -> None:
    partial = packages / f".{download.cache_name}.{os.getpid()}"
    async with slots:
        try:
            if download.url.startswith("file:"):
                shutil.copyfile(unquote(urlparse(download.url).path), partial)
            else:
                await download_to_path(client, download.url, partial)
            intact = is_intact(partial, download)
            if intact:
                partial.replace(packages / download.cache_name)
        except Exception as error:  # rattler's download errors have no common class.
            message = f"Cannot download {download.name}: {without_credentials(str(error))}."
            raise Failure(Problem("download", message, NETWORK_REMEDY)) from None
        finally:
            partial.unlink(missing_ok=True)
    if not intact:
        message = f"{download.name} does not have the sha256 in the lock."
        raise Failure(
            Problem("checksum", message, "Check the mirror, and that nobody edited the lock.")
        )


def is_intact(path: Path, download: Download) -> bool:
    return path.exists() and (download.is_built or sha256(path) == download.sha256)


def remembered_sha256(path: Path) -> str:
    """A large file is read again only when the file system says that it has changed."""
    stat = path.stat()
    if stat.st_size < 2**24:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    note = folder() / "hashes" / f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"
    if not note.exists() or note.stat().st_size != 64:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(sha256(path), "ascii")
    return note.read_text("ascii")


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
