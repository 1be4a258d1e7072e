"""Commands that make locks and rendered trees."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from hpcdeploy.cli.commands.options import File, Json, Lab
from hpcdeploy.cli.source import Source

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
    from hpcdeploy.cli import locking

    locking.lock(context.obj, Source(file, lab), update, check)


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
    from hpcdeploy.cli import rendering

    rendering.render(context.obj, Source(file, lab), output)
