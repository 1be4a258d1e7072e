"""Lists the images of an OCI registry, which Apptainer cannot."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlencode, urljoin, urlsplit
from urllib.request import Request, urlopen

from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.envs import cache
from hpcdeploy.images.login import registry_login
from hpcdeploy.images.transfer import REGISTRY_REMEDY
from hpcdeploy.spec import image_uri
from hpcdeploy.spec.image_uri import Uri

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_SECONDS = 30


class Listed(NamedTuple):
    uri: Uri
    digest: str


def images(place: Uri, https: bool, known: Iterable[str] = ()) -> list[Listed]:
    """Every tag of the repository `place`, and of those below it that the registry tells of or that
    are `known`.
    """
    os.environ.update(cache.proxy_variables())
    try:
        client = _Client(place.host, https)
        # Hosted registries show their catalogue to nobody.
        catalogue = client.every("_catalog", "repositories", quiet=(401, 403, 404))
        below = [path for path in (*catalogue, *known) if place.holds(place._replace(path=path))]
        own = [place.path] if place.path and not below else []
        tags = {path: client.tags(path) for path in sorted({*own, *below})}
        if tags and all(found is None for found in tags.values()):
            raise ValueError("it refuses this login (401 or 403), or nothing is pushed there yet")
        tagged = [(path, tag) for path, found in tags.items() for tag in found or ()]
        with ThreadPoolExecutor(8) as pool:
            manifests = list(
                pool.map(lambda pair: client.get("/manifests/".join(pair), quiet=(404,))[0], tagged)
            )
        return [
            Listed(image_uri.parse(f"oras://{place.host}/{path}:{tag}"), layer["digest"])
            for (path, tag), manifest in zip(tagged, manifests, strict=True)
            for layer in manifest.get("layers", ())
            if ".sif" in layer["mediaType"]
        ]
    except (OSError, HTTPException, ValueError, KeyError) as error:
        raise Failure(
            Problem("registry", f"Cannot list {place}: {error}.", REGISTRY_REMEDY)
        ) from None


class _Client:
    def __init__(self, host: str, https: bool) -> None:
        scheme = "https" if https else "http"
        self._root = f"{scheme}://{host}/v2/"
        self._login = registry_login(host)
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
        repository = re.split("/(?:tags|manifests)/", path)[0]
        try:
            try:
                return _fetch(self._root + path, self._authorizations.get(repository))
            except HTTPError as refusal:
                if refusal.code != 401:
                    raise
                answer = self._answer(refusal.headers.get("WWW-Authenticate", ""))
                self._authorizations[repository] = answer
                return _fetch(self._root + path, answer)
        except HTTPError as error:
            if error.code not in quiet:
                raise
            return {}, ""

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
        granted, _ = _fetch(f"{realm}?{urlencode(fields)}", basic)
        return f"Bearer {granted.get('token') or granted['access_token']}"


def _fetch(url: str, authorization: str | None, tries: int = 4) -> tuple[dict[str, Any], str]:
    request = Request(url, headers={"Accept": f"{_MANIFEST}, application/json"})
    if authorization:
        request.add_unredirected_header("Authorization", authorization)
    try:
        with urlopen(request, timeout=_SECONDS) as response:
            return json.load(response), response.headers.get("Link", "")
    except HTTPError as error:
        wait = error.headers.get("Retry-After", "")
        seconds = int(wait) if wait.isdigit() else 2
        if error.code != 429 or tries == 1 or seconds > _SECONDS:
            raise
    time.sleep(seconds)
    return _fetch(url, authorization, tries - 1)
