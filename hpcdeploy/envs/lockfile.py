"""Reads and writes version 1 of conda-lock's format.

conda-lock itself takes over a second to import, and brings thirty dependencies. A test has it read
what is written here.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hpcdeploy.base.problems import BadInput, Problem, newer_format
from hpcdeploy.spec.text import read_text
from hpcdeploy.state.resources import Download

# The category of the program that installs the rest. conda-lock and micromamba pass over it.
INSTALLER = "installer"
# In custom_metadata: a digest of what pip was asked for, less the versions.
PIP_KEY = "pip"
# In custom_metadata: the name of the project that is installed on top, or "" if it has no code to
# install. A lock from 0.2.0 or earlier lacks the key, and has the project among its packages.
PROJECT_KEY = "project"
_PACKAGE_FILE = re.compile(r"[\w.+!%-]+-[\w.+!%]+-[\w.+%]+\.(conda|tar\.bz2|whl)")
_HEADER = "# Written by `hpcdeploy lock`. Commit it; do not edit it.\n"


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True)


class Hashes(_Entry):
    # Wheels have none.
    md5: str | None = None
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Locked(_Entry):
    name: Annotated[str, Field(pattern=r"^[\w.+-]+$")]
    version: str
    manager: Literal["conda", "pip"] = "conda"
    platform: str
    dependencies: dict[str, str] = {}
    # A package's file; or, under pip, a source archive, `git+URL@COMMIT` or a folder. A path that
    # is relative to the lock is written `file:../x`.
    url: Annotated[str, Field(pattern=r"^[a-z][a-z0-9+]*:[^\s{}]+$")]
    hash: Hashes
    category: str = "main"
    optional: bool = False
    # Where a `file:` URL leads on this machine.
    path: Path | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _can_be_named_in_scripts(self) -> "Locked":
        if self.url.startswith("git+") and not re.search(r"@[0-9a-f]{40}(#|$)", self.url):
            raise ValueError("the URL names no commit")
        if not self.is_source and not _PACKAGE_FILE.fullmatch(self.url.rpartition("/")[2]):
            raise ValueError("the URL is not that of a package")
        return self

    @property
    def is_source(self) -> bool:
        """Whether a wheel has to be built from it."""
        return self.manager == "pip" and not self.url.endswith(".whl")

    @property
    def file_name(self) -> str:
        # Only what versions hold is decoded, so that the name stays one that scripts can take as it
        # is.
        return re.sub("%2[1Bb]", lambda escape: unquote(escape[0]), self.url.rpartition("/")[2])

    @property
    def download(self) -> Download:
        return Download(
            self.file_name, self.path.as_uri() if self.path else self.url, self.hash.sha256
        )

    @property
    def build(self) -> str:
        """Of a wheel, its platform."""
        if self.is_source:
            return "source"
        return re.sub(r"\.(conda|tar\.bz2|whl)$", "", self.file_name).rpartition("-")[2]


class Channel(_Entry):
    url: str
    used_env_vars: list[str] = []


class Metadata(_Entry):
    content_hash: dict[str, str]
    channels: list[Channel]
    platforms: list[str]
    sources: list[str]
    custom_metadata: dict[str, str] = {}


class Adjustments(_Entry):
    """How one platform's packages depart from what the file asks for, and what else its entries
    cannot show.
    """

    # conda specs that pip's side needs, as torchvision beside conda's PyTorch.
    added: tuple[str, ...] = ()
    # conda specs that the platform lacks: with pip's line that stands in, or with none.
    replaced: dict[str, str | None] = {}
    # The branch or tag that each git commit was taken from.
    revisions: dict[str, str] = {}
    # What sources are built for.
    glibc: str | None = None
    architectures: tuple[str, ...] | None = None


class Lock(_Entry):
    version: Literal[1] = 1
    metadata: Metadata
    package: list[Locked]
    # Not stored, so that they may change without a new lock: the project's own code as it is now,
    # and the variables that builds see.
    own: Locked | None = Field(default=None, exclude=True)
    variables: dict[str, str] = Field(default={}, exclude=True)

    def packages(
        self, platform: str, category: str = "main", manager: str = "conda"
    ) -> list[Locked]:
        return [
            e
            for e in self.package
            if (e.platform, e.category, e.manager) == (platform, category, manager)
        ]

    def wheels(self, platform: str) -> list[Locked]:
        return self.packages(platform, manager="pip")

    def adjustments(self, platform: str) -> Adjustments:
        noted = self.metadata.custom_metadata.get(adjustments_key(platform), "{}")
        return Adjustments.model_validate_json(noted)

    def download_bytes(self, platform: str) -> int:
        """As far as the channels told."""
        noted = self.metadata.custom_metadata.get(size_key(platform), "")
        return int(noted) if noted.isdecimal() else 0

    def text(self) -> str:
        return _HEADER + yaml.dump(
            self.model_dump(exclude_none=True), Dumper=yaml.CSafeDumper, sort_keys=False
        )


def size_key(platform: str) -> str:
    return f"bytes-{platform}"


def adjustments_key(platform: str) -> str:
    return f"adjustments-{platform}"


def located(entry: Locked, folder: Path) -> Locked:
    """With its path, if it is a file on this machine. `folder` holds the lock."""
    if not entry.url.startswith("file:"):
        return entry
    path = os.path.abspath(folder / unquote(urlsplit(entry.url).path))
    return entry.model_copy(update={"path": Path(path)})


def digest(packages: Iterable[Locked]) -> str:
    """Names a set of packages, wherever they came from."""
    return hashlib.sha256(
        "".join(sorted(entry.hash.sha256 for entry in packages)).encode()
    ).hexdigest()[:12]


def read(path: Path) -> Lock:
    remedy = "Restore it from version control, or delete it and run `hpcdeploy lock`."
    try:
        lock = Lock.model_validate(yaml.load(read_text(path, remedy), yaml.CSafeLoader))
        for platform in lock.metadata.platforms:
            lock.adjustments(platform)
        return lock.model_copy(update={"package": [located(e, path.parent) for e in lock.package]})
    except yaml.YAMLError as error:
        line = (
            error.problem_mark.line + 1
            if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark
            else None
        )
        raise BadInput(
            Problem("bad-lock", "The lock is not valid YAML.", remedy, file=str(path), line=line)
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("version",) and isinstance(first["input"], int):
            raise newer_format("The lock", first["input"], str(path)) from None
        where = ".".join(map(str, first["loc"])) or None
        raise BadInput(
            Problem("bad-lock", f"{first['msg']}.", remedy, file=str(path), path=where)
        ) from None
