"""Commands that write and read cluster files."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from hpcdeploy.base import wrapping
from hpcdeploy.cli.commands.options import File, Json, Lab
from hpcdeploy.cli.terminal import run
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.models import json_schema

app = Typer()


@app.command(epilog="Example: hpcdeploy init --discover 'head1,gpu[01-16]'")
def init(
    context: Context,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The file to write.")
    ] = Path("cluster.yaml"),
    from_slurm: Annotated[
        Path | None,
        Option(metavar="FILE", help="Import a slurm.conf and the files beside it.", readable=False),
    ] = None,
    from_inventory: Annotated[
        Path | None,
        Option(metavar="FILE", help="Import an Ansible inventory, INI or YAML.", readable=False),
    ] = None,
    discover: Annotated[
        str | None,
        Option(metavar="HOSTS", help="Look at these hosts over SSH, as [USER@]gpu[01-16],head1."),
    ] = None,
    limit: Annotated[
        str | None, Option(metavar="NAME", help="Of an inventory with several clusters, this one.")
    ] = None,
    lab: Annotated[
        bool,
        Option("--lab", help="Discover the lab whose file is in the same folder as the new file."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a cluster file from what a site has.

    With no source, it describes this machine, and applying it needs no root.
    """
    from hpcdeploy.operations.init import InitRequest, InitResult, init

    request = InitRequest(output, from_slurm, from_inventory, discover, limit, lab)

    def show(result: InitResult) -> None:
        if result.file:
            wrapping.show(f"Wrote {', '.join(map(str, result.files))}.\n{result.summary}")
            if result.guesses:
                wrapping.show(
                    wrapping.bulleted("Look at what was guessed or added", result.guesses)
                )
            print(
                f"Next: hpcdeploy {'validate' if request.sources else 'apply'} "
                f"{shlex.quote(str(output))}"
            )

    run(context, init, request, show)


@app.command(epilog="Example: hpcdeploy lint cluster.yaml")
def lint(context: Context, file: File, lab: Lab = False, as_json: Json = False) -> None:
    """Check a cluster file. Reaches no host."""
    from hpcdeploy.operations.lint import LintResult, lint

    def show(result: LintResult) -> None:
        if result.summary:
            wrapping.show(f"{file} is valid. {result.summary}")

    run(context, lint, Source(file, lab), show)


@app.command(epilog="Example: hpcdeploy schema > cluster.schema.json")
def schema(context: Context, as_json: Json = False) -> None:
    """Print the JSON Schema of cluster files."""
    context.obj.fields["schema"] = json_schema()
    context.obj.print(json.dumps(json_schema(), indent=2))
