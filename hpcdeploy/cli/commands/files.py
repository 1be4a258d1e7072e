"""Commands that write and read cluster files."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from hpcdeploy.cli import describe
from hpcdeploy.cli.commands.options import File, Json, Lab

app = Typer()


@app.command(epilog="Example: hpcdeploy init && hpcdeploy apply cluster.yaml")
def init(
    context: Context,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The file to write.")] = Path("cluster.yaml"),
    as_json: Json = False,
) -> None:
    """Write a cluster file for this machine, which needs no root."""
    describe.init(context.obj, output)


@app.command(epilog="Example: hpcdeploy lint cluster.yaml")
def lint(context: Context, file: File, lab: Lab = False, as_json: Json = False) -> None:
    """Check a cluster file. Reaches no host."""
    describe.lint(context.obj, file, lab)


@app.command(epilog="Example: hpcdeploy schema > cluster.schema.json")
def schema(context: Context, as_json: Json = False) -> None:
    """Print the JSON Schema of cluster files."""
    describe.schema(context.obj)
