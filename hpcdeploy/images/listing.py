"""Lists the images of an OCI registry, which Apptainer cannot."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import NamedTuple

from hpcdeploy.agent.registry import REGISTRY_REMEDY, Client
from hpcdeploy.base import image_uri
from hpcdeploy.base.image_uri import Uri
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.envs import cache


class Listed(NamedTuple):
    uri: Uri
    digest: str


def images(place: Uri, https: bool, known: Iterable[str] = ()) -> list[Listed]:
    """Every tag of the repository `place`, and of those below it that the registry tells of or that
    are `known`.
    """
    os.environ.update(cache.proxy_variables())
    try:
        client = Client(place.host, https)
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
