"""The program: its commands, and the one place where every failure becomes a report and an exit code."""

import io
import sys
from typing import Annotated, Any

import typer
from typer import Context, Option

from hpcdeploy import __version__
from hpcdeploy.cli.commands import files, hosts, images, labs, sizing, software
from hpcdeploy.cli.report import Report
from hpcdeploy.problems import BadInput, Failure, Problem

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for commands in (files, software, hosts, images, sizing, labs):
    app.add_typer(commands.app)


@app.callback(invoke_without_command=True)
def hpcdeploy(
    context: Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """One file describes a GPU cluster. One command makes the hosts match it and proves that they work."""
    if not context.invoked_subcommand:
        print(f"hpcdeploy {__version__}" if version else context.get_help())


def run(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Read here as well, so that even a mistake in the arguments gives a JSON document.
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    report = Report("--json" in own)
    try:
        code: Any = app(arguments, prog_name="hpcdeploy", standalone_mode=False, obj=report)
        if code == 130:
            raise KeyboardInterrupt
    except Failure as failure:
        report.add(failure.problems)
        report.fail(failure.exit_code)
    except (KeyboardInterrupt, typer.Abort):
        report.add([Problem("interrupted", "Interrupted.", "Run the command again to finish.")])
        report.fail(130)
    except typer.TyperException as error:
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        report.add([Problem("usage", message, "See `hpcdeploy --help`.")])
        report.fail(BadInput.exit_code)
    except OSError as error:
        message = f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
        report.add([Problem("os", message, "Check the path, its permissions and the free space.")])
    sys.stdout.flush()
    return report.finish()
