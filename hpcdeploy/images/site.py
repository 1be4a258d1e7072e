"""The site file: what users of a cluster need to know of it.

`apply` writes it, and it holds no secret.
"""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, field_validator

from hpcdeploy.base import image_uri, site_file
from hpcdeploy.base.image_uri import Uri
from hpcdeploy.base.problems import BadInput, Problem, newer_format
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.text import read_text


class SiteImage(BaseModel):
    name: str
    uri: str | None
    file: str

    @field_validator("uri")
    @classmethod
    def _is_an_image(cls, text: str | None) -> str | None:
        return text and image_uri.image(text).text


class Registry(BaseModel):
    uri: str
    https: bool = True
    # In PEM form.
    public_key: str | None = None

    @field_validator("uri")
    @classmethod
    def _is_a_registry(cls, text: str) -> str:
        return image_uri.registry(text).text

    @property
    def address(self) -> Uri:
        return image_uri.registry(self.uri)

    def key_for(self, uri: Uri) -> str | None:
        return self.public_key if self.address.holds(uri) else None

    def https_for(self, uri: Uri) -> bool:
        return self.https or not self.shares_host(uri)

    def shares_host(self, uri: Uri) -> bool:
        return uri.host.lower() == self.address.host.lower()


class SiteFile(BaseModel):
    format: Literal[1]
    cluster: str
    apptainer: str
    registry: Registry | None
    images: list[SiteImage]
    # Hosts read it without pydantic, as hpcdeploy.agent.jobs.site.Site.
    jobs: dict[str, Any] | None = None

    def text(self) -> str:
        return self.model_dump_json(indent=1) + "\n"


def registry(cluster: Cluster) -> Registry | None:
    if not (images := cluster.spec.images) or not images.registry:
        return None
    key = read_text(cluster.local_path(images.public_key)) if images.public_key else None
    return Registry(uri=images.registry, https=images.https, public_key=key)


def find() -> SiteFile | None:
    path = site_file.find()
    return _read(Path(path)) if path else None


def _read(path: Path) -> SiteFile:
    try:
        return SiteFile.model_validate_json(read_text(path, f"Check {site_file.VARIABLE}."))
    except ValidationError as invalid:
        first = invalid.errors()[0]
        if first["loc"] == ("format",) and re.fullmatch("[0-9]+", str(first["input"])):
            raise newer_format("The site file", first["input"], str(path)) from None
        message, where = (
            f"The site file is damaged: {first['msg']}.",
            ".".join(map(str, first["loc"])) or None,
        )
        remedy = "`hpcdeploy apply` writes it again."
        raise BadInput(Problem("bad-site", message, remedy, file=str(path), path=where)) from None
