"""Commands that make locks and rendered trees."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from hpcdeploy.cli import show_software
from hpcdeploy.cli.commands.options import File, Json, Lab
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
