"""Reads and writes version 1 of conda-lock's format."""

from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hpcdeploy.problems import BadInput, Problem
from hpcdeploy.state.resources import Download

# The category of the program that installs the rest. conda-lock and micromamba pass over it.
INSTALLER = "installer"
_HEADER = "# Written by `hpcdeploy lock`. Commit it; do not edit it.\n"


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True)


class Hashes(_Entry):
    md5: str
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Locked(_Entry):
    name: str
    version: str
    manager: Literal["conda"] = "conda"
    platform: str
    dependencies: dict[str, str] = {}
    url: Annotated[str, Field(pattern=r"^[a-z0-9]+://[^\s{}]+/[\w.+!%-]+-[\w.+!%]+-[\w.+%]+\.(conda|tar\.bz2)$")]
    hash: Hashes
    category: str = "main"
    optional: bool = False

    @property
    def download(self) -> Download:
        return Download(self.url.rpartition("/")[2], self.url, self.hash.sha256)

    @property
    def build(self) -> str:
        return self.url.removesuffix(".conda").removesuffix(".tar.bz2").rpartition("-")[2]


class Channel(_Entry):
    url: str
    used_env_vars: list[str] = []


class Metadata(_Entry):
    content_hash: dict[str, str]
    channels: list[Channel]
    platforms: list[str]
    sources: list[str]


class Lock(_Entry):
    version: Literal[1] = 1
    metadata: Metadata
    package: list[Locked]

    def packages(self, platform: str, category: str = "main") -> list[Locked]:
        return [entry for entry in self.package if (entry.platform, entry.category) == (platform, category)]

    def text(self) -> str:
        return _HEADER + yaml.dump(self.model_dump(), Dumper=yaml.CSafeDumper, sort_keys=False)


def read(path: Path) -> Lock:
    remedy = "Restore it from version control, or delete it and run `hpcdeploy lock`."
    try:
        return Lock.model_validate(yaml.load(path.read_bytes(), yaml.CSafeLoader))
    except OSError as error:
        raise BadInput(Problem("bad-lock", f"{error.strerror}.", remedy, file=str(path))) from None
    except yaml.YAMLError as error:
        line = error.problem_mark.line + 1 if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark else None
        raise BadInput(Problem("bad-lock", "The lock is not valid YAML.", remedy, file=str(path), line=line)) from None
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("version",):
            remedy = "Upgrade hpcdeploy: this one reads version 1 of the lock format."
        where = ".".join(map(str, first["loc"])) or None
        raise BadInput(Problem("bad-lock", f"{first['msg']}.", remedy, file=str(path), path=where)) from None
