"""Resources that run code of `agent` on a host."""

from collections.abc import Callable, Iterable
from typing import Any

from hpcdeploy.agent.changes.steps import Step
from hpcdeploy.components.component import NOTICE
from hpcdeploy.remote.packer import pack
from hpcdeploy.state.resources import File, Program

_END = """
if __name__ == "__main__":
    print(result[1])
    raise SystemExit(result[0])
"""


def program(
    steps: Callable[..., Iterable[Step]],
    *arguments: object,
    revert: str | None = None,
    **fields: Any,
) -> Program:
    """The arguments travel as their repr.

    With `revert`, the change undoes itself if it cuts the connection.
    """
    call = f"{steps.__name__}({', '.join(map(ascii, arguments))})"
    packed = pack(Step.__module__, steps.__module__)

    def text(mode: str) -> str:
        return f"{packed}result = outcome({mode!r}, lambda: {call}, {revert!r}){_END}"

    confirm = text("confirm") if revert else None
    return Program(guard=text("guard"), script=text("script"), confirm=confirm, **fields)


def program_file(path: str, call: str, *modules: str) -> File:
    """A program that exits with what `call` gives."""
    text = f"#!/usr/bin/python3 -IS\n# {NOTICE}\n{pack(*modules)}sys.exit({call})\n"
    return File(name=path, content=text.encode(), mode=0o755)
