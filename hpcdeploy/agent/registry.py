"""Asks an OCI registry what Apptainer cannot: its tags, and what a tag stands for."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import time
from collections.abc import Iterator
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urljoin, urlsplit
from urllib.request import Request, urlopen

from hpcdeploy.agent.registry_login import registry_login
from hpcdeploy.base.image_uri import Uri

REGISTRY_REMEDY = (
    "Check the URI. Give a login in APPTAINER_DOCKER_USERNAME and APPTAINER_DOCKER_PASSWORD, "
    "and --no-https for a plain registry."
)
_MANIFEST = "application/vnd.oci.image.manifest.v1+json, application/json"
# With the lists of an image's platforms, so that the digest is the one that its makers publish.
_ANY_MANIFEST = (
    "application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.oci.image.manifest.v1+json"
)
_HUB = "docker.io"
_SECONDS = 30


def manifest_digest(uri: Uri, https: bool, logs_in: bool = True) -> str:
    host = uri.host or _HUB
    path = uri.path
    # As in docker://pytorch/pytorch, where the first part is no host.
    if not re.search(r"[.:]|^localhost$", host):
        path = f"{host}/{path}"
        host = _HUB
    if host == _HUB and "/" not in path:
        path = f"library/{path}"
    tag = uri.version[1:] or "latest"
    manifest, _ = Client(host, https, logs_in).read(f"{path}/manifests/{tag}", _ANY_MANIFEST)
    return f"sha256:{hashlib.sha256(manifest).hexdigest()}"


class Client:
    def __init__(self, host: str, https: bool, logs_in: bool = True) -> None:
        scheme = "https" if https else "http"
        self._root = f"{scheme}://{host}/v2/"
        self._login = registry_login(host) if logs_in else None
        # What last let us into each repository.
        self._authorizations: dict[str, str | None] = {}
        # Docker Hub's name leads to its web site.
        with contextlib.suppress(HTTPError), urlopen(self._root, timeout=_SECONDS) as page:
            if page.headers.get_content_type() == "text/html":
                self._root = f"{scheme}://registry-1.{host}/v2/"

    def every(self, path: str, key: str, quiet: tuple[int, ...]) -> Iterator[str]:
        while path:
            document, link = self.get(path, quiet)
            yield from document.get(key) or ()
            more = re.match("<(.+?)>", link)
            # Only the query, so that the login goes to no other server.
            path = f"{path.partition('?')[0]}?{urlsplit(more[1]).query}" if more else ""

    def get(self, path: str, quiet: tuple[int, ...]) -> tuple[dict[str, Any], str]:
        """The document and its Link header. Both are empty for a status in `quiet`."""
        try:
            body, link = self.read(path, _MANIFEST)
        except HTTPError as error:
            if error.code not in quiet:
                raise
            return {}, ""
        return json.loads(body), link

    def read(self, path: str, accepted: str) -> tuple[bytes, str]:
        repository = re.split("/(?:tags|manifests)/", path)[0]
        try:
            return _fetch(self._root + path, self._authorizations.get(repository), accepted)
        except HTTPError as refusal:
            if refusal.code != 401:
                raise
            answer = self._answer(refusal.headers.get("WWW-Authenticate", ""))
            self._authorizations[repository] = answer
            return _fetch(self._root + path, answer, accepted)

    def tags(self, path: str) -> list[str] | None:
        """None if it is closed to us. Hosted registries say that of an image not yet pushed, too."""
        try:
            return sorted(self.every(f"{path}/tags/list", "tags", quiet=(404,)))
        except HTTPError as error:
            if error.code not in (401, 403):
                raise
            return None

    def _answer(self, challenge: str) -> str | None:
        basic = self._login and f"Basic {self._login}"
        if not challenge.lower().startswith("bearer"):
            return basic
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = urljoin(self._root, fields.pop("realm"))
        if urlsplit(realm).scheme not in ("https", urlsplit(self._root).scheme):
            raise ValueError("the registry asks for a login over plain HTTP")
        granted = json.loads(_fetch(f"{realm}?{urlencode(fields)}", basic, _MANIFEST)[0])
        return f"Bearer {granted.get('token') or granted['access_token']}"


def _fetch(url: str, authorization: str | None, accepted: str, tries: int = 4) -> tuple[bytes, str]:
    request = Request(url, headers={"Accept": accepted})
    if authorization:
        request.add_unredirected_header("Authorization", authorization)
    try:
        with urlopen(request, timeout=_SECONDS) as response:
            return response.read(), response.headers.get("Link", "")
    except HTTPError as error:
        wait = error.headers.get("Retry-After", "")
        seconds = int(wait) if wait.isdigit() else 2
        if error.code != 429 or tries == 1 or seconds > _SECONDS:
            raise
    time.sleep(seconds)
    return _fetch(url, authorization, accepted, tries - 1)
