"""How `--help` is laid out, and what a mistake in the arguments says."""

import re
from collections.abc import Sequence
from typing import Any

from typer import Context, TyperException
from typer._click.formatting import HelpFormatter
from typer.core import TyperGroup

from hpcdeploy.base.problems import Problem

MANUAL = (
    "The manual is in hpcdeploy's source: start with README.md, which lists the pages of docs/. "
    "docs/reference.md describes each key of the cluster file."
)
# A command that is in none of them comes under the last.
_HEADINGS = {
    "Describe a cluster": ("init", "lint", "schema", "lock"),
    "Change and check it": ("plan", "apply", "validate", "history", "rollback"),
    "Keep it in service": ("status", "node", "run", "usage", "report", "backup", "restore"),
    "Run jobs": ("submit", "sweep", "job", "fit"),
    "More": (),
}


class _Formatter(HelpFormatter):
    """Leaves out typer's signs for types, and keeps an example whole, so that it can be copied."""

    def write_usage(self, prog: str, args: str = "", prefix: str | None = None) -> None:
        plain = re.sub("[{}]", "", args).replace("[[", "[").replace("]]", "]")
        super().write_usage(prog, plain, prefix)

    def write_dl(self, rows: Sequence[tuple[str, str]], *args: Any, **keywords: Any) -> None:
        plain = [
            (re.sub(r" <\S+>$", "", name), re.sub(r"  \[x[<>]=?\d+\]", "", text))
            for name, text in rows
        ]
        super().write_dl(plain, *args, **keywords)

    def write_text(self, text: str) -> None:
        about, found, example = text.partition("Example: ")
        if about:
            super().write_text(about.strip())
            self.write("\n" if found else "")
        if found:
            self.write(f"Example:\n  {example}\n")


class _Context(Context):
    formatter_class = _Formatter


class Root(TyperGroup):
    def format_commands(self, ctx: Any, formatter: HelpFormatter) -> None:
        placed = {name for names in _HEADINGS.values() for name in names}
        others = [name for name in self.commands if name not in placed]
        width = max(map(len, self.commands))
        for heading, names in _HEADINGS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(n.ljust(width), self.commands[n].short_help or "") for n in names or others]
                )


def lay_out(command: Any) -> None:
    command.context_class = _Context
    # typer would cut a long sentence short.
    command.short_help = re.split(r"(?<=\.)\s", command.help or "")[0]


def usage_problem(error: TyperException) -> Problem:
    message = error.format_message() if hasattr(error, "format_message") else str(error)
    context = getattr(error, "ctx", None)
    path = context.command_path if context else "hpcdeploy"
    remedy = f"See `{path} --help`."
    if context and message.startswith("Missing command"):
        remedy = f"Choose from {', '.join(context.command.commands)}."
    elif context and (example := (context.command.epilog or "").partition("Example: ")[2]):
        remedy = f"For example: `{example}`. {remedy}" if context.parent else remedy
    return Problem("usage", message if message.endswith((".", "?")) else f"{message}.", remedy)
