"""Pulls an image on a login host."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
from http.client import HTTPException
from pathlib import Path

from hpcdeploy.agent.jobs import apptainer
from hpcdeploy.agent.jobs.site import JobSite, cache_folder, usage
from hpcdeploy.agent.registry import REGISTRY_REMEDY, manifest_digest
from hpcdeploy.base import image_uri
from hpcdeploy.base.image_uri import Uri
from hpcdeploy.base.log import running
from hpcdeploy.base.problems import Failure, Problem


def parsed(text: str) -> Uri:
    try:
        return image_uri.image(text)
    except ValueError as error:
        message, _, remedy = str(error).rpartition(". ")
        raise usage(f"{message}.", remedy) from None


def _of_site(site: JobSite, uri: Uri, https: bool) -> tuple[bool, str | None]:
    """Whether to use HTTPS, and the key that the image must be signed with."""
    if not site.registry:
        return https, None
    place = image_uri.registry(site.registry["uri"])
    is_plain = place.host.lower() == uri.host.lower() and not site.registry["https"]
    return https and not is_plain, site.registry["public_key"] if place.holds(uri) else None


def pull(site: JobSite, uri: Uri, file: Path, https: bool, key: str | None = None) -> bool:
    """Says whether a signature was verified. Nothing is put at `file` unless all went well."""
    program = apptainer.fetch(site)
    https, sites_key = _of_site(site, uri, https)
    key = key or sites_key

    def run(doing: str, remedy: str, *words: str) -> None:
        # conda's Apptainer finds mksquashfs beside it.
        variables = {**os.environ, "PATH": f"{os.path.dirname(program)}:{os.environ['PATH']}"}
        with running([program, *words]):
            done = subprocess.run([program, *words], input=b"", stdout=2, env=variables)
        if done.returncode:
            raise Failure(Problem("image", f"{doing} {uri} failed.", remedy))

    print(f"Pulling {uri}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent) as folder:
        partial = f"{folder}/image.sif"
        plain = [] if https else ["--no-https"]
        run("Pulling", REGISTRY_REMEDY, "pull", "--disable-cache", *plain, partial, uri.source)
        if key:
            Path(folder, "key.pem").write_text(key)
            remedy = "Nothing was kept. Ask whoever publishes it."
            run("Verifying", remedy, "verify", "--key", f"{folder}/key.pem", partial)
        os.replace(partial, file)
    return bool(key)


def _pinned(site: JobSite, uri: Uri, https: bool) -> Uri:
    if uri.version.startswith("@"):
        return uri
    try:
        digest = manifest_digest(uri, _of_site(site, uri, https)[0])
    except (OSError, HTTPException, ValueError, KeyError) as error:
        message = f"Cannot look up {uri}: {error}."
        raise Failure(Problem("registry", message, REGISTRY_REMEDY)) from None
    return image_uri.parse(f"{uri.text}@{digest}")


def cached(site: JobSite, text: str, https: bool) -> tuple[Uri, Path]:
    """What the URI means now, by its digest, and its file. That may be yet to pull."""
    uri = parsed(text)
    folder = cache_folder() / "pulled"
    if site.shared and not site.shares(str(folder)):
        remedy = f"Set XDG_CACHE_HOME to a folder below {' or '.join(site.shared)}."
        raise usage(f"The job's hosts cannot see {folder}.", remedy)
    uri = _pinned(site, uri, https)
    # What was pulled with no key is not taken for verified.
    kind = "signed-" if _of_site(site, uri, https)[1] else ""
    return uri, folder / f"{kind}{uri.version[1:].replace(':', '-')}.sif"


def pull_once(site: JobSite, uri: Uri, file: Path, https: bool) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_suffix(".lock").open("w") as lock:
        # Lustre can be mounted without locks. Two commands then both pull, and no harm is done.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.exists():
            pull(site, uri, file, https)
