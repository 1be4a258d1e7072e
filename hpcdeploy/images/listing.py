"""Lists the images of an OCI registry, which Apptainer cannot."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlencode, urljoin, urlsplit
from urllib.request import Request, urlopen

from hpcdeploy.agent.problems import Failure, Problem
from hpcdeploy.envs import cache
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
        tagged = [
            (path, tag)
            for path in sorted({*own, *below})
            for tag in sorted(client.every(f"{path}/tags/list", "tags", quiet=(404,)))
        ]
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
        self._root, self._login = f"{'https' if https else 'http'}://{host}/v2/", _login(host)

    def every(self, path: str, key: str, quiet: tuple[int, ...]) -> Iterator[str]:
        while path:
            document, link = self.get(path, quiet)
            yield from document.get(key) or ()
            # Only the query, so that the login goes to no other server.
            path = (
                f"{path.partition('?')[0]}?{urlsplit(more[1]).query}"
                if (more := re.match("<(.+?)>", link))
                else ""
            )

    def get(self, path: str, quiet: tuple[int, ...]) -> tuple[dict[str, Any], str]:
        """The document and its Link header. Both are empty for a status in `quiet`."""
        try:
            try:
                return _fetch(self._root + path, None)
            except HTTPError as refusal:
                if refusal.code != 401:
                    raise
                return _fetch(
                    self._root + path, self._answer(refusal.headers.get("WWW-Authenticate", ""))
                )
        except HTTPError as error:
            if error.code not in quiet:
                raise
            return {}, ""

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


def _fetch(url: str, authorization: str | None) -> tuple[dict[str, Any], str]:
    request = Request(url, headers={"Accept": f"{_MANIFEST}, application/json"})
    if authorization:
        request.add_unredirected_header("Authorization", authorization)
    with urlopen(request, timeout=_SECONDS) as response:
        return json.load(response), response.headers.get("Link", "")


def _login(host: str) -> str | None:
    """From where Apptainer takes it, as `user:password` in base64."""
    if user := os.environ.get("APPTAINER_DOCKER_USERNAME"):
        return base64.b64encode(
            f"{user}:{os.environ.get('APPTAINER_DOCKER_PASSWORD', '')}".encode()
        ).decode()
    for name in (".apptainer/docker-config.json", ".docker/config.json"):
        if (path := Path.home() / name).is_file():
            login: str | None = (
                json.loads(path.read_bytes()).get("auths", {}).get(host, {}).get("auth")
            )
            if login:
                return login
    return None
