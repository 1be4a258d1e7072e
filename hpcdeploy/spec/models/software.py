"""Environments and images."""

from typing import Annotated, Literal

from pydantic import Field

from hpcdeploy.spec import values as v
from hpcdeploy.spec.models.base import Model, Variables


class Software(Model):
    """Where software goes, and where it comes from."""

    prefix: Annotated[str, v.parsed(v.plain_path, {"type": "string"})] = Field(
        "/opt/hpcdeploy",
        description="Holds environments, images and modulefiles. With `connection: "
        "local` it may be relative or "
        "start with `~`.",
    )
    channels: v.Many[v.Text] = Field(
        ("conda-forge",), description="Conda channels, the most preferred first."
    )


class Environment(Model):
    """A locked conda environment, which users get with `module load NAME`."""

    recipe: v.Text | None = Field(
        None, description="A recipe to start from: its name, or its folder, as `./md`."
    )
    packages: v.Many[v.Text] = Field((), description="Conda packages, as `numpy` or `python=3.12`.")
    pip: v.Many[v.Text] = Field(
        (),
        description="Packages for pip, each written as a line of requirements.txt: a release, "
        "an archive, "
        "a git commit or a folder.",
    )
    file: v.Text | None = Field(
        None, description="An environment.yml, pyproject.toml or requirements.txt to start from."
    )
    extras: v.Many[v.Text] = Field((), description="Extras of the pyproject.toml to install.")
    groups: v.Many[v.Text] = Field(
        (), description="Dependency groups of the pyproject.toml to install."
    )
    cuda: v.Cuda | None = Field(
        None,
        description="A version, or `none` for the CPU. "
        "By default the newest that its hosts can run.",
    )
    nodes: v.Selector | None = Field(
        None, description="Its hosts. By default, all but those that only serve storage."
    )
    platforms: v.Many[Literal["linux-64", "linux-aarch64", "osx-64", "osx-arm64", "win-64"]] = (
        Field((), description="Further platforms to lock it for, on the CPU, such as a laptop's.")
    )
    keep: v.Many[Annotated[str, v.matching("[0-9a-f]{12}", "a version", "See `env list`.")]] = (
        Field((), description="Earlier versions that `env prune` must leave.")
    )
    local_copy: v.HostPath | None = Field(
        None,
        description="A folder on compute hosts' own disks. Each keeps a copy there, "
        "so that imports spare the shared storage.",
    )
    variables: Variables = Field({}, description="Environment variables that loading it sets.")


class ImageBuild(Model):
    """An Apptainer image of an environment."""

    environment: v.Name = Field(description="The environment that it holds.")
    base: v.Text | None = Field(
        None, description="A URI, a SIF or a folder. By default the official image of `os`."
    )
    packages: v.Many[v.PackageName] = Field(
        (), description="Packages of the base's own system, for apt or dnf."
    )
    files: dict[v.HostPath, v.Text] = Field(
        {}, description="By its path in the image, a file or a folder to copy there."
    )
    run: v.Many[v.Text] = Field(
        (), description="Shell commands that run last, with the environment active."
    )


class Images(Model):
    """Apptainer images."""

    registry: v.Text | None = Field(
        None, description="Where built images go, as `oras://HOST/PATH`."
    )
    https: bool = Field(True, description="Whether the registry's host speaks HTTPS.")
    public_key: v.Text | None = Field(
        None,
        description="A PEM file. What is pulled from the registry must be signed with its "
        "private key.",
    )
    build: dict[v.Name, ImageBuild] = Field({}, description="Images to build.")
    pull: dict[v.Name, v.Text] = Field({}, description="The URIs of prebuilt images.")
