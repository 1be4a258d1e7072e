"""Commands for a cluster that is in service."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from hpcdeploy.cli.commands.options import File, Json, Lab, Limit, NoValidate, Yes
from hpcdeploy.cli.terminal import run
from hpcdeploy.operations.source import Source

app = Typer()
Since = Annotated[str, Option(metavar="TIME", help="As 7d, or 2030-06-01.")]
Until = Annotated[
    str | None, Option(metavar="TIME", help="A date stands for its start, in UTC. Default: now.")
]


@app.command(epilog="Example: hpcdeploy status cluster.yaml")
def status(context: Context, file: File, lab: Lab = False, as_json: Json = False) -> None:
    """Show the nodes, the GPUs, the queue and any drift. Exits 1 if a node is out of service."""
    from hpcdeploy.cli import show_operating
    from hpcdeploy.operations.status import status

    run(context, status, Source(file, lab), show_operating.status)


@app.command("run", epilog="Example: hpcdeploy run cluster.yaml --limit h100 -- uname -r")
def run_command(
    context: Context,
    file: File,
    command: Annotated[
        list[str], Argument(metavar="-- CMD", help="A command's words, or one line for the shell.")
    ],
    limit: Limit = None,
    time_limit: Annotated[str | None, Option(metavar="TIME", help="Default: 10m.")] = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Run a command on hosts, and fold equal output."""
    from hpcdeploy.cli import show_operating
    from hpcdeploy.operations import run as operation

    request = operation.RunRequest(Source(file, lab), command, limit, time_limit)
    run(context, operation.run, request, show_operating.run)


@app.command(epilog="Example: hpcdeploy usage cluster.yaml --since 2030-06-01 --by account")
def usage(
    context: Context,
    file: File,
    since: Since = "30d",
    until: Until = None,
    by: Annotated[
        str, Option(metavar="user|account|partition", help="What to add up by.")
    ] = "user",
    as_csv: Annotated[bool, Option("--csv", help="Print it for a spreadsheet.")] = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Show the GPU and CPU hours that jobs have used."""
    from hpcdeploy.cli import show_operating
    from hpcdeploy.operations.usage import UsageRequest, usage

    show = show_operating.usage_as_csv if as_csv else show_operating.usage
    run(context, usage, UsageRequest(Source(file, lab), since, by, until), show)


@app.command(epilog="Example: hpcdeploy report cluster.yaml --since 7d --html week.html")
def report(
    context: Context,
    file: File,
    since: Since = "30d",
    until: Until = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write it as one page.")] = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Show what the cluster delivered, and what its faults cost."""
    from hpcdeploy.cli import show_report
    from hpcdeploy.operations.report import ReportRequest, report

    run(context, report, ReportRequest(Source(file, lab), since, until, html), show_report.report)


@app.command(epilog="Example: hpcdeploy backup cluster.yaml -o monday.tar.gz")
def backup(
    context: Context,
    file: File,
    output: Annotated[Path, Option("-o", "--output", metavar="ARCHIVE", help="A new file.")],
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Save what only the controller has: keys, histories, the queue and the accounts."""
    from hpcdeploy.operations.backup import BackupRequest, BackupResult, backup

    def show(result: BackupResult) -> None:
        if result.archive:
            print(f"Wrote {result.archive}. It holds the cluster's keys, so keep it private.")

    run(context, backup, BackupRequest(Source(file, lab), output), show)


@app.command(epilog="Example: hpcdeploy restore cluster.yaml monday.tar.gz")
def restore(
    context: Context,
    file: File,
    archive: Annotated[
        Path, Argument(metavar="ARCHIVE", help="What `backup` wrote.", readable=False)
    ],
    yes: Yes = False,
    wait: Annotated[
        str | None,
        Option(metavar="TIME", help="How long to wait for jobs newer than the backup."),
    ] = None,
    end_jobs: Annotated[bool, Option("--end-jobs", help="End those jobs instead.")] = False,
    no_validate: NoValidate = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Put a backup on the controller, then apply the file."""
    from hpcdeploy.cli import show_hosts
    from hpcdeploy.operations.changing import ChangeOptions
    from hpcdeploy.operations.restore import RestoreRequest, restore

    options = ChangeOptions(yes, not no_validate, wait=wait)
    request = RestoreRequest(Source(file, lab), archive, options, end_jobs)
    run(context, restore, request, show_hosts.apply)
