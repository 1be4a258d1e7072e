"""The program: its commands, and the one place where every failure becomes a report and an exit
code.
"""

import contextlib
import sys
from typing import Annotated, Any

import typer
from typer import Context, Option

from hpcdeploy import __version__
from hpcdeploy.base.log import show_on_stderr
from hpcdeploy.base.problems import BadInput
from hpcdeploy.base.report import Report
from hpcdeploy.cli.commands import (
    files,
    hosts,
    images,
    jobs,
    labs,
    nodes,
    operating,
    sizing,
    software,
)
from hpcdeploy.cli.help import MANUAL, Root, lay_out, usage_problem
from hpcdeploy.cli.run_log import RunLog

app = typer.Typer(cls=Root, pretty_exceptions_enable=False, rich_markup_mode=None)
for commands in (files, software, hosts, operating, nodes, images, jobs, sizing, labs):
    app.add_typer(commands.app)


def _be_verbose(wanted: bool) -> None:
    if wanted:
        show_on_stderr()


@app.callback(
    invoke_without_command=True,
    epilog=f"{MANUAL} Example: hpcdeploy init && hpcdeploy apply cluster.yaml",
)
def hpcdeploy(
    context: Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
    verbose: Annotated[
        bool,
        Option(
            "--verbose",
            "-v",
            help="Show each command, its host and its time.",
            callback=_be_verbose,
            expose_value=False,
        ),
    ] = False,
) -> None:
    """One file describes a GPU cluster.

    One command makes the hosts match it and proves that they work.
    """
    if not context.invoked_subcommand:
        print(f"hpcdeploy {__version__}" if version else context.get_help())


def program() -> Any:
    """Every command takes --verbose."""
    root = typer.main.get_command(app)
    (verbose,) = (option for option in root.params if option.name == "verbose")
    commands = [root]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        lay_out(command)
        if command is not root:
            command.params.append(verbose)
    return root


def run(arguments: list[str]) -> int:
    report = Report.of(arguments)
    with RunLog() as log, report.catching():
        try:
            code: Any = program()(
                arguments, prog_name="hpcdeploy", standalone_mode=False, obj=report
            )
        except typer.Abort:
            code = 130
        except typer.TyperException as error:
            raise BadInput(usage_problem(error)) from None
        if code == 130:
            raise KeyboardInterrupt
    was_declined = any(problem.code == "declined" for problem in report.problems)
    if report.exit_code in (1, 130) and not was_declined:
        _name_the_log(report, log)
    return report.finish()


def _name_the_log(report: Report, log: RunLog) -> None:
    # A cache that cannot be written must not hide what went wrong.
    with contextlib.suppress(OSError):
        if file := log.save():
            report.fields["run_log"] = str(file)
            report.print_problems()
            print(f"The log of this run is {file}", file=sys.stderr)
