"""The part of the site file that jobs are made from."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdeploy.base.hostlist import expand
from hpcdeploy.base.problems import BadInput, Problem, newer_format
from hpcdeploy.base.site_file import NAME, VARIABLE, find

# Of a node group's variables, which its hosts give to logins.
GROUP_VARIABLES = "/etc/profile.d/hpcdeploy-variables.sh"


@dataclass(frozen=True)
class Alike:
    """Hosts with the same hardware. None is unknown."""

    hosts: str
    cpus: int | None
    threads: int
    gpus: int | None
    # The GPUs' models, each with its compute capability, as `9.0`.
    capabilities: Sequence[Sequence[str]] = field(default=(), compare=False)

    @cached_property
    def names(self) -> list[str]:
        return expand(self.hosts)


@dataclass(frozen=True)
class Partition:
    name: str
    default: bool
    seconds: int | None
    # Of the fastest network that all its hosts are on.
    subnet: str | None
    groups: list[Alike]


@dataclass(frozen=True)
class Software:
    # Of the site's; or an image's file or URI; or empty for what the user's shell has.
    name: str
    image: bool
    hosts: str
    # Those that matter to a job. None for an image that was built elsewhere.
    packages: list[str] | None

    @property
    def is_own(self) -> bool:
        return not self.name

    @property
    def is_remote(self) -> bool:
        return "://" in self.name

    @property
    def mpi(self) -> str | None:
        return next((mpi for mpi in ("openmpi", "mpich") if mpi in (self.packages or ())), None)

    def __str__(self) -> str:
        if self.is_own:
            return "your environment"
        return f"the {'image' if self.image else 'environment'} {self.name}"

    def may_have(self, package: str) -> bool:
        return self.packages is None or package in self.packages


@dataclass(frozen=True)
class JobSite:
    cluster: str
    prefix: str
    scheduler: str
    # Whether hpcdeploy configures the scheduler, which then knows no more than this file does.
    managed: bool
    partitions: list[Partition]
    software: list[Software]
    # The paths of shared storage.
    shared: list[str]
    group_variables: bool
    # For hosts whose names may not resolve.
    addresses: dict[str, str]
    # Those that have the site's Apptainer.
    apptainer_hosts: str = ""
    # The URLs of the conda channels that a user may fetch her own Apptainer from.
    channels: Sequence[str] = ()
    # From the images' part of the file: its `uri`, `https` and `public_key`.
    registry: dict[str, Any] | None = None

    @property
    def program(self) -> str:
        return f"{self.prefix}/bin/hpcdeploy"

    def shares(self, path: str) -> bool:
        return any(
            f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(mount)}/")
            for mount in self.shared
        )


def usage(message: str, remedy: str) -> BadInput:
    return BadInput(Problem("usage", message, remedy))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hpcdeploy").absolute()


def load(own: str | None = None) -> JobSite:
    if not (path := find(own)):
        remedy = f"Run this on a login host of the cluster, or set {VARIABLE} to PREFIX/{NAME}."
        raise BadInput(Problem("no-site", "There is no site file here.", remedy))
    try:
        with open(path, "rb") as file:
            stored = json.load(file)
        if stored["format"] != 1:
            raise newer_format("The site file", stored["format"], path)
        if not (jobs := stored.get("jobs")):
            remedy = (
                "Submit from a login host. "
                "If this is one, ask the cluster's admin to run `hpcdeploy apply`."
            )
            raise BadInput(
                Problem("no-site", "This host's site file says nothing of jobs.", remedy, file=path)
            )
        jobs["software"] = [_known(Software, row) for row in jobs["software"]]
        jobs["partitions"] = [
            _known(Partition, {**row, "groups": [_known(Alike, group) for group in row["groups"]]})
            for row in jobs["partitions"]
        ]
        with_images = ",".join(one.hosts for one in jobs["software"] if one.image and one.hosts)
        jobs["apptainer_hosts"] = jobs.get("apptainer_hosts") or with_images
        site: JobSite = _known(JobSite, {**jobs, "registry": stored.get("registry")})
    except OSError as error:
        raise BadInput(
            Problem("no-site", f"{error.strerror}.", f"Check {VARIABLE}.", file=path)
        ) from None
    except (ValueError, KeyError, TypeError):
        remedy = "Ask the cluster's admin to run `hpcdeploy apply`, which writes it again."
        raise BadInput(
            Problem("bad-site", "The site file is damaged.", remedy, file=path)
        ) from None
    return site


def _known(kind: Any, row: dict[str, Any]) -> Any:
    """A later version may add keys within the format."""
    return kind(**{name: row[name] for name in kind.__dataclass_fields__ if name in row})
