"""The program: its commands, and the one place where every failure becomes a report and an exit
code.
"""

from typing import Annotated, Any

import typer
from typer import Context, Option

from hpcdeploy import __version__
from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.cli.commands import files, hosts, images, jobs, labs, sizing, software

app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)
for commands in (files, software, hosts, images, jobs, sizing, labs):
    app.add_typer(commands.app)


@app.callback(
    invoke_without_command=True, epilog="Example: hpcdeploy init && hpcdeploy apply cluster.yaml"
)
def hpcdeploy(
    context: Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """One file describes a GPU cluster.

    One command makes the hosts match it and proves that they work.
    """
    if not context.invoked_subcommand:
        print(f"hpcdeploy {__version__}" if version else context.get_help())


def run(arguments: list[str]) -> int:
    report = Report.of(arguments)
    with report.catching():
        try:
            code: Any = app(arguments, prog_name="hpcdeploy", standalone_mode=False, obj=report)
        except typer.Abort:
            code = 130
        except typer.TyperException as error:
            message = error.format_message() if hasattr(error, "format_message") else str(error)
            raise BadInput(Problem("usage", message, "See `hpcdeploy --help`.")) from None
        if code == 130:
            raise KeyboardInterrupt
    return report.finish()
