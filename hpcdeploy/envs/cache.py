"""The admin's download cache.

Each package is fetched once, whatever the number of hosts and clusters.
"""

import asyncio
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from urllib.parse import unquote, urlparse
from urllib.request import getproxies

import rattler
from rattler.exceptions import ConfigError
from rattler.package_streaming import download_to_path

from hpcdeploy.agent.problems import BadInput, Failure, Problem
from hpcdeploy.state.progress import Progress
from hpcdeploy.state.resources import Download

NETWORK_REMEDY = (
    "Check this machine's network, or set a mirror or a proxy in ~/.config/hpcdeploy/config.toml."
)
_AT_ONCE = 6


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "hpcdeploy"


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


def without_credentials(text: str) -> str:
    return re.sub(r"/t/[^/\s]+/", "/t/***/", re.sub(r"://[^/\s]*@", "://***@", text))


def fetch(downloads: Iterable[Download], report: Callable[[int, int], None]) -> None:
    """Bring what is missing or damaged. `report` gets the number done and the number needed."""
    packages = folder() / "packages"
    packages.mkdir(parents=True, exist_ok=True)
    missing = [d for d in dict.fromkeys(downloads) if not _is_intact(packages / d.cache_name, d)]

    async def fetch_all() -> None:
        client, slots = rattler.Client.from_config(settings()), asyncio.Semaphore(_AT_ONCE)
        for done, fetched in enumerate(
            asyncio.as_completed([_fetch(client, slots, d, packages) for d in missing]), 1
        ):
            await fetched
            report(done, len(missing))

    asyncio.run(fetch_all())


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
            intact = _is_intact(partial, download)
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


def _is_intact(path: Path, download: Download) -> bool:
    return path.exists() and sha256(path) == download.sha256


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
