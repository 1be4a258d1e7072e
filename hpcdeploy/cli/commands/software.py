"""Commands that make locks, rendered trees and bundles, and that look after environments."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from hpcdeploy.cli import show_software
from hpcdeploy.cli.commands.options import File, Json, Lab, Yes
from hpcdeploy.cli.terminal import run
from hpcdeploy.operations.source import Source

app = Typer()


@app.command(epilog="Example: hpcdeploy lock cluster.yaml --check")
def lock(
    context: Context,
    file: File,
    update: Annotated[
        bool, Option("--update", help="Move every package to its newest version.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Write nothing; exit 1 if a lock is missing or stale.")
    ] = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Write the locks that are missing or stale. Reaches no host."""
    from hpcdeploy.operations.lock import LockRequest, lock

    run(context, lock, LockRequest(Source(file, lab), update, check), show_software.lock)


@app.command(epilog="Example: hpcdeploy render cluster.yaml -o out")
def render(
    context: Context,
    file: File,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Write the Ansible tree, image definitions and locks.

    The tree runs by itself. Reaches no host.
    """
    from hpcdeploy.operations.render import RenderRequest, render

    run(context, render, RenderRequest(Source(file, lab), output), show_software.render)


@app.command(epilog="Example: hpcdeploy bundle cluster.yaml -o bundle")
def bundle(
    context: Context,
    file: File,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Gather what `apply` would download, for a site with no route out."""
    from hpcdeploy.operations.bundle import BundleRequest, bundle

    run(context, bundle, BundleRequest(Source(file, lab), output), show_software.bundle)


environments = Typer(
    name="env",
    help="List the installed environments, or delete old versions.",
    epilog="Example: hpcdeploy env list cluster.yaml",
)
app.add_typer(environments)


@environments.command("list", epilog="Example: hpcdeploy env list cluster.yaml")
def list_versions(context: Context, file: File, lab: Lab = False, as_json: Json = False) -> None:
    """List every version that the hosts have."""
    from hpcdeploy.operations.environments import EnvRequest, list_versions

    run(context, list_versions, EnvRequest(Source(file, lab)), show_software.versions)


@environments.command(epilog="Example: hpcdeploy env show cluster.yaml torch")
def show(
    context: Context,
    file: File,
    name: Annotated[str, Argument(metavar="NAME", help="An environment.")],
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Show an environment's packages, and how its earlier versions differ."""
    from hpcdeploy.operations.environments import EnvRequest, list_versions

    run(context, list_versions, EnvRequest(Source(file, lab), name), show_software.environment)


@environments.command(epilog="Example: hpcdeploy env prune cluster.yaml")
def prune(
    context: Context, file: File, yes: Yes = False, lab: Lab = False, as_json: Json = False
) -> None:
    """Delete the versions that no job, module or rollback needs."""
    from hpcdeploy.operations.environments import EnvRequest, prune

    run(context, prune, EnvRequest(Source(file, lab), yes=yes), show_software.pruned)
