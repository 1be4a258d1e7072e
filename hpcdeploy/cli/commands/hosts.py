"""Commands that reach the hosts."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from hpcdeploy.cli.commands.options import (
    Adopt,
    Batch,
    File,
    Json,
    Lab,
    Limit,
    NoValidate,
    Wait,
    Yes,
)
from hpcdeploy.cli.terminal import run
from hpcdeploy.operations.source import Source

app = Typer()


@app.command(epilog="Example: hpcdeploy plan cluster.yaml --diff")
def plan(
    context: Context,
    file: File,
    diff: Annotated[bool, Option("--diff", help="Show each change in full.")] = False,
    exit_code: Annotated[bool, Option("--exit-code", help="Exit 3 if anything differs.")] = False,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="PLAN", help="Save it for `apply --plan`.")
    ] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print it for a merge request.")] = False,
    limit: Limit = None,
    adopt: Adopt = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Show what differs on the hosts. Changes nothing."""
    from hpcdeploy.cli import show_hosts
    from hpcdeploy.operations.plan import PlanRequest, plan

    request = PlanRequest(Source(file, lab), limit, adopt or (), exit_code, output, markdown)
    run(context, plan, request, partial(show_hosts.plan, with_diffs=diff))


@app.command(epilog="Example: hpcdeploy apply cluster.yaml --limit 'gpu[01-04]'")
def apply(
    context: Context,
    file: File,
    saved: Annotated[
        Path | None,
        Option("--plan", metavar="PLAN", help="Do just what `plan -o` saved, with no question."),
    ] = None,
    yes: Yes = False,
    limit: Limit = None,
    adopt: Adopt = None,
    no_validate: NoValidate = False,
    batch: Batch = None,
    wait: Wait = None,
    bundle: Annotated[
        Path | None, Option(metavar="DIR", help="Take packages and images from this bundle.")
    ] = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Make the hosts match the file, then check that they work."""
    from hpcdeploy.cli import show_hosts
    from hpcdeploy.operations.apply import ApplyRequest, apply
    from hpcdeploy.operations.changing import ChangeOptions

    options = ChangeOptions(yes, not no_validate, batch, wait)
    request = ApplyRequest(Source(file, lab), limit, adopt or (), options, bundle, saved)
    run(context, apply, request, show_hosts.apply)


@app.command(epilog="Example: hpcdeploy history cluster.yaml --show 12 > earlier.yaml")
def history(
    context: Context,
    file: File,
    show: Annotated[
        int | None, Option(metavar="ID", help="Print the cluster file of that entry.")
    ] = None,
    diff: Annotated[
        int | None, Option(metavar="ID", help="Print how that entry's file differed from the last.")
    ] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="As 7d, or 2030-06-01.")] = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """List the runs that changed the cluster."""
    from hpcdeploy.cli import show_hosts
    from hpcdeploy.operations.history import HistoryRequest, history

    run(context, history, HistoryRequest(Source(file, lab), show, since, diff), show_hosts.history)


@app.command(epilog="Example: hpcdeploy rollback cluster.yaml --to 12")
def rollback(
    context: Context,
    file: File,
    to: Annotated[
        int | None, Option(metavar="ID", help="Default: one step back, to the last good state.")
    ] = None,
    yes: Yes = False,
    no_validate: NoValidate = False,
    batch: Batch = None,
    wait: Wait = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Apply an earlier state from the history. Lists what that cannot undo."""
    from hpcdeploy.cli import show_hosts
    from hpcdeploy.operations.changing import ChangeOptions
    from hpcdeploy.operations.rollback import RollbackRequest, rollback

    options = ChangeOptions(yes, not no_validate, batch, wait)
    run(context, rollback, RollbackRequest(Source(file, lab), to, options), show_hosts.apply)


@app.command("rotate-key", epilog="Example: hpcdeploy rotate-key cluster.yaml")
def rotate_key(context: Context, file: File, lab: Lab = False, as_json: Json = False) -> None:
    """Give every host a new munge key."""
    from hpcdeploy.cli import show_hosts
    from hpcdeploy.operations.rotate_key import rotate_key

    run(context, rotate_key, Source(file, lab), show_hosts.apply)


@app.command(epilog="Example: hpcdeploy validate cluster.yaml --level full --html report.html")
def validate(
    context: Context,
    file: File,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="GROUP",
            help="Of host, gpu, nccl, net, mpi, storage, scheduler, env, site; or a check's id.",
        ),
    ] = None,
    level: Annotated[
        str | None,
        Option(metavar="quick|full|burn-in", help="full also loads idle hosts. Default: quick."),
    ] = None,
    burn_for: Annotated[
        str | None, Option("--for", metavar="TIME", help="How long a burn-in lasts. Default: 1h.")
    ] = None,
    python: Annotated[
        str | None, Option(metavar="COMMAND", help="A Python with PyTorch that the hosts have.")
    ] = None,
    user: Annotated[
        str | None, Option("--as", metavar="USER", help="The user that runs the test jobs.")
    ] = None,
    time_limit: Annotated[
        str | None, Option(metavar="TIME", help="Of each test job. Default: 3m.")
    ] = None,
    with_passed: Annotated[
        bool, Option("--all", help="Also list the checks that pass, with their figures.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Fail on warnings and skipped checks too.")
    ] = False,
    drain: Annotated[
        bool, Option("--drain", help="Drain the nodes that fail, with the reason.")
    ] = False,
    accept: Annotated[
        bool, Option("--accept", help="Compare the hosts from now on with what they have now.")
    ] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report as one page.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    prometheus: Annotated[
        Path | None, Option(metavar="FILE", help="Write metrics for the textfile collector.")
    ] = None,
    save_evidence: Annotated[
        Path | None, Option(metavar="FILE", help="Write what the hosts said.")
    ] = None,
    from_evidence: Annotated[
        Path | None, Option(metavar="FILE", help="Judge that again. Reaches no host.")
    ] = None,
    limit: Limit = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Check that the cluster works, and name the part that does not. Changes no configuration."""
    from hpcdeploy.cli import show_hosts
    from hpcdeploy.operations.validate import CheckOptions, ValidateRequest, validate

    outputs = {
        "--html": html,
        "--junit": junit,
        "--prometheus": prometheus,
        "--save-evidence": save_evidence,
    }
    options = CheckOptions(only or (), level, user, time_limit, strict, python, burn_for)
    request = ValidateRequest(
        Source(file, lab), limit, options, drain, from_evidence, outputs, accept
    )
    is_quick = level in (None, "quick") and not only and not from_evidence
    show = partial(show_hosts.validate, with_passed=with_passed, is_quick=is_quick)
    run(context, validate, request, show)
