"""The addresses of images in OCI registries."""

from __future__ import annotations

import re
from typing import NamedTuple

TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
# One part of a repository's path, as the distribution specification has it.
PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_VERSION = rf"(?::(?P<tag>{TAG}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?"
_FORMS = {
    "oras": rf"(?P<host>{_HOST})(?:/(?P<path>{PART}(?:/{PART})*){_VERSION})?/?",
    "docker": rf"(?:(?P<host>{_HOST})/)?(?P<path>{PART}(?:/{PART})*){_VERSION}",
}


class Uri(NamedTuple):
    text: str
    scheme: str
    host: str
    path: str
    # With the sign before it: `:1.2` or `@sha256:...`. Empty if there is none.
    version: str

    def __str__(self) -> str:
        return self.text

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def source(self) -> str:
        """For Apptainer, which refuses a tag beside a digest."""
        return re.sub(r":[^:/@]+@", "@", self.text)

    def below(self, name: str, tag: str) -> Uri:
        return parse(f"{self.text}/{name}:{tag}")

    def holds(self, other: Uri) -> bool:
        return self.host.lower() == other.host.lower() and f"/{other.path}/".startswith(
            f"/{self.path}/".replace("//", "/")
        )


def parse(text: str) -> Uri:
    """Raises ValueError with two sentences: what is wrong, then the remedy."""
    scheme, _, rest = text.partition("://")
    if "@" in re.sub("@sha256:[^@/]*$", "", text):
        remedy = (
            "Remove it, and give it in APPTAINER_DOCKER_USERNAME and APPTAINER_DOCKER_PASSWORD."
        )
        raise ValueError(f"The URI holds a login. {remedy}")
    if scheme not in _FORMS:
        raise ValueError(
            f"{text[:120]!r} is not an image's URI. Start it with oras:// or docker://."
        )
    if not (found := re.fullmatch(_FORMS[scheme], rest)):
        remedy = f"Write it as {scheme}://HOST/PATH:TAG, with the path in lower case."
        raise ValueError(f"{text[:120]!r} is not an image's URI. {remedy}")
    version = (
        f"@{found['digest']}" if found["digest"] else f":{found['tag']}" if found["tag"] else ""
    )
    return Uri(text.rstrip("/"), scheme, found["host"] or "", found["path"] or "", version)


def image(text: str) -> Uri:
    if not (uri := parse(text)).path:
        raise ValueError(f"{text} names no image. Write it as oras://HOST/PATH:TAG.")
    return uri


def registry(text: str) -> Uri:
    if (uri := parse(text)).scheme != "oras" or uri.version:
        raise ValueError(
            f"{text} is not a place for images. Write it as oras://HOST/PATH, without a tag."
        )
    return uri
