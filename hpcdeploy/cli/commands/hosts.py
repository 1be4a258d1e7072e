"""Commands that reach the hosts."""

from pathlib import Path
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


@app.command(epilog="Example: hpcdeploy validate cluster.yaml --level full --html report.html")
def validate(
    context: Context,
    file: File,
    only: Annotated[
        list[str] | None,
        Option(metavar="GROUP", help="Of host, gpu, nccl, net, mpi, storage, scheduler, env; or a check's id."),
    ] = None,
    level: Annotated[
        str | None, Option(metavar="quick|full", help="full also loads idle hosts. Default: quick.")
    ] = None,
    user: Annotated[str | None, Option("--as", metavar="USER", help="The user that runs the test jobs.")] = None,
    time_limit: Annotated[str | None, Option(metavar="TIME", help="Of each test job. Default: 3m.")] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings and skipped checks too.")] = False,
    drain: Annotated[bool, Option("--drain", help="Drain the nodes that fail, with the reason.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report as one page.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    prometheus: Annotated[Path | None, Option(metavar="FILE", help="Write metrics for the textfile collector.")] = None,
    save_evidence: Annotated[Path | None, Option(metavar="FILE", help="Write what the hosts said.")] = None,
    from_evidence: Annotated[Path | None, Option(metavar="FILE", help="Judge that again. Reaches no host.")] = None,
    limit: Limit = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Check that the cluster works, and name the part that does not. Changes no configuration."""
    from hpcdeploy.cli import validate

    outputs = {"--html": html, "--junit": junit, "--prometheus": prometheus, "--save-evidence": save_evidence}
    flags = validate.Flags(only or (), level, user, time_limit, strict, drain, from_evidence, outputs)
    validate.validate(context.obj, file, lab, limit, flags)
