"""image build, push, pull and list."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hpcdeploy.base import effects, image_uri
from hpcdeploy.base.image_uri import Uri
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.site_file import NAME, VARIABLE
from hpcdeploy.base.suggest import sentences, suggest
from hpcdeploy.envs import locks
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.envs.request import TOOLS
from hpcdeploy.images import build as builder
from hpcdeploy.images import listing, programs, site, transfer
from hpcdeploy.images.build import Built
from hpcdeploy.images.image import Image, describe
from hpcdeploy.images.site import SiteFile
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.cluster import Cluster


@dataclass(frozen=True)
class BuildRequest:
    source: Source
    output: Path
    # None for all.
    name: str | None = None
    https: bool = True


@dataclass(frozen=True)
class PushRequest(BuildRequest):
    tag: str | None = None
    key: Path | None = None


@dataclass(frozen=True)
class PullRequest:
    # NAME, NAME:TAG or a URI.
    image: str
    output: Path | None = None
    key: Path | None = None
    https: bool = True


@dataclass(frozen=True)
class ListRequest:
    # None for the site's own images.
    uri: str | None = None
    https: bool = True


@dataclass(frozen=True)
class ImageInfo:
    name: str
    uri: str | None
    digest: str | None
    file: Path | None
    # None in a list.
    status: Literal["built", "unchanged", "pushed", "pulled"] | None = None
    # Whether it was signed for a push, or verified after a pull.
    signed: bool | None = None


@dataclass
class ImagesResult(Outcome):
    images: list[ImageInfo] = field(default_factory=list)


def build(request: BuildRequest, listener: Listener) -> ImagesResult:
    result = ImagesResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        registry = site.registry(cluster)
        for image, built, _ in _built(result, listener, cluster, request):
            uri = str(registry.address.below(image.name, image.tag)) if registry else None
            result.images.append(
                ImageInfo(
                    image.name,
                    uri,
                    built.digest,
                    built.file,
                    "built" if built.fresh else "unchanged",
                )
            )
    return result


def push(request: PushRequest, listener: Listener) -> ImagesResult:
    result = ImagesResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        registry = _registry_to_push_to(cluster, request)
        https = request.https and registry.https
        for image, built, tools in _built(result, listener, cluster, request):
            uri = registry.address.below(image.name, request.tag or image.tag)
            listener.say(f"Pushing {uri}")
            effects.changing()
            apptainer = programs.apptainer(listener, tools)
            digest = transfer.push(
                apptainer, built.file, uri, https, request.key, registry.public_key
            )
            result.images.append(
                ImageInfo(image.name, str(uri), digest, built.file, "pushed", bool(request.key))
            )
    return result


def _registry_to_push_to(cluster: Cluster, request: PushRequest) -> site.Registry:
    problem = cluster.document.problem
    if not (registry := site.registry(cluster)):
        remedy = "Add `registry: oras://HOST/PATH` under `images`."
        raise BadInput(problem(("images", "registry"), "missing", "There is no registry.", remedy))
    if request.tag is not None and not re.fullmatch(image_uri.TAG, request.tag):
        remedy = "Use letters, digits and . _ - only."
        raise BadInput(Problem("usage", f"{request.tag!r} is not a tag.", remedy, path="--tag"))
    if request.key:
        transfer.read_key(request.key, "PRIVATE")
    elif registry.public_key:
        message = "Nobody could pull an image that is not signed."
        raise BadInput(problem(("images", "public_key"), "key", message, "Pass --key."))
    return registry


def _built(
    result: Outcome, listener: Listener, cluster: Cluster, request: BuildRequest
) -> Iterator[tuple[Image, Built, Lock]]:
    name = request.name
    declared = cluster.spec.images.build if cluster.spec.images else {}
    if not declared or (name is not None and name not in declared):
        message = f"No image named {name!r} is built." if name else "The file builds no image."
        remedy = suggest(name or "", declared, "Add one under `images.build`.")
        raise BadInput(
            cluster.document.problem(("images", "build"), "unknown-reference", message, remedy)
        )
    names = [name] if name else sorted(declared)
    environments = {TOOLS, *(declared[name].environment for name in names)}
    locked = locks.for_use(cluster, environments, listener.say)
    for image in [describe(cluster, name, locked[declared[name].environment]) for name in names]:
        file = request.output / f"{image.name}.sif"
        built = builder.build(cluster, image, locked[TOOLS], file, listener, request.https)
        if built.fresh:
            effects.changing()
        result.add(built.warnings)
        yield image, built, locked[TOOLS]


def pull(request: PullRequest, listener: Listener) -> ImagesResult:
    result = ImagesResult()
    with result.catching():
        here = site.find()
        if "://" in request.image:
            uri = _parsed(request.image, image_uri.image)
            name = uri.name
        else:
            uri = _of_site(here, request.image)
            name = request.image.partition(":")[0]
        file = _destination(request.output or Path(), name)
        registry = here.registry if here else None
        if request.key:
            public_key: str | None = transfer.read_key(request.key, "PUBLIC")
        else:
            public_key = registry.key_for(uri) if registry else None
        apptainer = programs.apptainer(listener, sites=here.apptainer if here else None)
        listener.say(f"Pulling {uri}")
        https = request.https and (not registry or registry.https_for(uri))
        digest = transfer.pull(apptainer, uri, file, https, public_key)
        result.images.append(ImageInfo(name, str(uri), digest, file, "pulled", bool(public_key)))
    return result


def _destination(output: Path, name: str) -> Path:
    file = output / f"{name}.sif" if output.is_dir() else output
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        message = "No file can be written there."
        raise BadInput(Problem("output", message, "Check -o.", file=str(file)))
    return file


def _of_site(here: SiteFile | None, source: str) -> Uri:
    (name, _, tag), here = source.partition(":"), _required(here)
    known = {image.name: image for image in here.images}
    if name not in known:
        remedy = suggest(name, known, "Give a URI, as oras://HOST/PATH:TAG.")
        raise BadInput(Problem("usage", f"{here.cluster} has no image named {name!r}.", remedy))
    if not (text := known[name].uri):
        raise BadInput(Problem("usage", f"{name} is in no registry.", f"Use {known[name].file}."))
    uri = image_uri.image(text)
    return _parsed(f"{uri.source.removesuffix(uri.version)}:{tag}", image_uri.image) if tag else uri


def list_images(request: ListRequest, listener: Listener) -> ImagesResult:
    result = ImagesResult()
    with result.catching():
        here = site.find()
        if request.uri is None:
            result.images += _on_site(_required(here))
        else:
            result.images += _in_registry(here, request.uri, request.https)
    return result


def _on_site(here: SiteFile) -> Iterator[ImageInfo]:
    for image in here.images:
        noted = Path(f"{image.file}.sha256")
        if noted.exists():
            digest = f"sha256:{noted.read_text('ascii', 'replace')[:64]}"
            yield ImageInfo(image.name, image.uri, digest, Path(str(image.file)))
        else:
            yield ImageInfo(image.name, image.uri, None, None)


def _in_registry(here: SiteFile | None, place: str, https: bool) -> Iterator[ImageInfo]:
    uri = _parsed(place, image_uri.registry)
    own = [image_uri.image(image.uri) for image in here.images if image.uri] if here else []
    if here and here.registry:
        https = https and here.registry.https_for(uri)
    known_paths = [other.path for other in own if other.host == uri.host]
    for found in listing.images(uri, https, known_paths):
        yield ImageInfo(found.uri.name, str(found.uri), found.digest, None)


def _required(here: SiteFile | None) -> SiteFile:
    if not here:
        remedy = (
            "Give a URI, as oras://HOST/PATH, "
            f"or set {VARIABLE} to the {NAME} in the cluster's prefix."
        )
        raise BadInput(Problem("no-site", "This machine has no site file.", remedy))
    return here


def _parsed(text: str, parse: Callable[[str], Uri]) -> Uri:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(Problem("usage", *sentences(error))) from None
