"""image build, push, pull and list."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from hpcdeploy.agent.jobs.site import NAME, VARIABLE
from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.agent.suggest import sentences, suggest
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.source import Source
from hpcdeploy.envs import locks
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.envs.request import TOOLS
from hpcdeploy.images import build as builder
from hpcdeploy.images import listing, programs, site, transfer
from hpcdeploy.images.build import Built
from hpcdeploy.images.image import Image, describe
from hpcdeploy.images.site import SiteFile
from hpcdeploy.spec import image_uri
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.image_uri import Uri


def build(report: Report, file: Path, name: str | None, output: Path, https: bool) -> None:
    report.fields["images"] = []
    cluster = Source(file).load(report)
    registry = site.registry(cluster)
    for image, built, _ in _built(report, cluster, name, output, https):
        uri = registry.address.below(image.name, image.tag) if registry else None
        _add(report, image.name, uri, built.digest, built.file)
        state = "built" if built.fresh else "unchanged"
        report.print(
            f"{built.file}: {state}, {built.file.stat().st_size / 1e6:,.0f} MB, {built.digest}"
        )


def push(
    report: Report,
    file: Path,
    name: str | None,
    output: Path,
    https: bool,
    tag: str | None,
    key: Path | None,
) -> None:
    report.fields["images"] = []
    cluster = Source(file).load(report)
    if not (registry := site.registry(cluster)):
        remedy = "Add `registry: oras://HOST/PATH` under `images`."
        raise BadInput(
            cluster.document.problem(
                ("images", "registry"), "missing", "There is no registry.", remedy
            )
        )
    if tag is not None and not re.fullmatch(image_uri.TAG, tag):
        raise BadInput(
            Problem(
                "usage",
                f"{tag!r} is not a tag.",
                "Use letters, digits and . _ - only.",
                path="--tag",
            )
        )
    if key:
        transfer.read_key(key, "PRIVATE")
    elif registry.public_key:
        message = "Nobody could pull an image that is not signed."
        raise BadInput(
            cluster.document.problem(("images", "public_key"), "key", message, "Pass --key.")
        )
    for image, built, tools in _built(report, cluster, name, output, https):
        uri = registry.address.below(image.name, tag or image.tag)
        with Progress() as progress:
            progress.say(f"Pushing {uri}")
            apptainer = programs.apptainer(progress, tools)
            digest = transfer.push(
                apptainer, built.file, uri, https and registry.https, key, registry.public_key
            )
        _add(report, image.name, uri, digest, built.file)
        report.print(f"{uri}: pushed, {'signed' if key else 'not signed'}, {digest}")


def _built(
    report: Report, cluster: Cluster, name: str | None, output: Path, https: bool
) -> Iterator[tuple[Image, Built, Lock]]:
    declared = cluster.spec.images.build if cluster.spec.images else {}
    if not declared or (name is not None and name not in declared):
        message = f"No image named {name!r} is built." if name else "The file builds no image."
        remedy = suggest(name or "", declared, "Add one under `images.build`.")
        raise BadInput(
            cluster.document.problem(("images", "build"), "unknown-reference", message, remedy)
        )
    names = [name] if name else sorted(declared)
    with Progress() as progress:
        locked = locks.for_use(
            cluster, {TOOLS, *(declared[name].environment for name in names)}, progress.say
        )
    for image in [describe(cluster, name, locked[declared[name].environment]) for name in names]:
        with Progress() as progress:
            built = builder.build(
                cluster, image, locked[TOOLS], output / f"{image.name}.sif", progress, https
            )
        report.add(built.warnings)
        yield image, built, locked[TOOLS]


def pull(report: Report, source: str, output: Path | None, https: bool, key: Path | None) -> None:
    report.fields["images"] = []
    here = site.find()
    uri = _parsed(source, image_uri.image) if "://" in source else _of_site(here, source)
    name = uri.name if "://" in source else source.partition(":")[0]
    file = output / f"{name}.sif" if output and output.is_dir() else output or Path(f"{name}.sif")
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise BadInput(
            Problem("output", "No file can be written there.", "Check -o.", file=str(file))
        )
    registry = here.registry if here else None
    public_key = (
        transfer.read_key(key, "PUBLIC") if key else registry.key_for(uri) if registry else None
    )
    with Progress() as progress:
        apptainer = programs.apptainer(progress, sites=here.apptainer if here else None)
        progress.say(f"Pulling {uri}")
        digest = transfer.pull(
            apptainer, uri, file, https and (not registry or registry.https_for(uri)), public_key
        )
    _add(report, name, uri, digest, file)
    report.print(
        f"{file}: pulled, {'signature verified' if public_key else 'no key to verify with'}, "
        f"{digest}"
    )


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


def show(report: Report, place: str | None, https: bool) -> None:
    report.fields["images"] = []
    here = site.find()
    if place is None:
        for image in _required(here).images:
            noted = Path(f"{image.file}.sha256")
            digest = (
                f"sha256:{noted.read_text('ascii', 'replace')[:64]}" if noted.exists() else None
            )
            _add(report, image.name, image.uri, digest, image.file if digest else None)
    else:
        uri = _parsed(place, image_uri.registry)
        own = [image_uri.image(image.uri) for image in here.images if image.uri] if here else []
        https &= here.registry.https_for(uri) if here and here.registry else True
        for found in listing.images(
            uri, https, [other.path for other in own if other.host == uri.host]
        ):
            _add(report, found.uri.name, found.uri, found.digest, None)
    rows = [
        (row["name"], row["uri"] or "-", row["file"] or row["digest"] or "-")
        for row in report.fields["images"]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    report.print("\n".join(lines) or "No images.")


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


def _add(
    report: Report, name: str, uri: Uri | str | None, digest: str | None, file: Path | str | None
) -> None:
    row = {"name": name, "uri": uri, "digest": digest, "file": file}
    report.fields["images"].append(
        {key: None if value is None else str(value) for key, value in row.items()}
    )
