"""Commands that reach the hosts."""

from typing import Annotated

from typer import Context, Option, Typer

from hpcdeploy.cli.commands.options import Adopt, File, Json, Lab, Limit

app = Typer()


@app.command(epilog="Example: hpcdeploy plan cluster.yaml --exit-code")
def plan(
    context: Context,
    file: File,
    exit_code: Annotated[bool, Option("--exit-code", help="Exit 3 if anything differs.")] = False,
    limit: Limit = None,
    adopt: Adopt = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Show what differs on the hosts. Changes nothing."""
    from hpcdeploy.cli import deploy

    deploy.plan(context.obj, file, lab, limit, adopt or [], exit_code)


@app.command(epilog="Example: hpcdeploy apply cluster.yaml --limit 'gpu[01-04]'")
def apply(
    context: Context,
    file: File,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask before removing anything.")] = False,
    limit: Limit = None,
    adopt: Adopt = None,
    no_validate: Annotated[bool, Option("--no-validate", help="Do not run the checks afterwards.")] = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Make the hosts match the file, then check that they work."""
    from hpcdeploy.cli import deploy

    deploy.apply(context.obj, file, lab, limit, adopt or [], yes, not no_validate)


@app.command(epilog="Example: hpcdeploy validate cluster.yaml --only net")
def validate(
    context: Context,
    file: File,
    only: Annotated[
        list[str] | None, Option(metavar="GROUP", help="Of host, gpu, nccl, net, mpi, storage, scheduler, env.")
    ] = None,
    user: Annotated[str | None, Option("--as", metavar="USER", help="The user that runs the test jobs.")] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings and skipped checks too.")] = False,
    limit: Limit = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Check that the cluster works. Changes no configuration."""
    from hpcdeploy.cli import validate

    validate.validate(context.obj, file, lab, limit, only or [], user, strict)
