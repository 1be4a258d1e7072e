"""Commands whose guard and script are a function of `onhost`."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from hpcdeploy.agent import changes as onhost
from hpcdeploy.agent.changes.steps import Step
from hpcdeploy.state.resources import Command

_IMPORT = re.compile(r"(?m)^from hpcdeploy\.agent\.changes\.(\w+) import .*\n")
_FUTURE = "from __future__ import annotations\n"
_END = """
if __name__ == "__main__":
    print(result[1])
    raise SystemExit(result[0])
"""


def modules(name: str) -> dict[str, str]:
    """The sources of a module of `onhost`, after those that it imports."""
    source = Path(onhost.__file__).with_name(f"{name}.py").read_text("utf-8")
    needed = {
        other: text
        for imported in _IMPORT.findall(source)
        for other, text in modules(imported).items()
    }
    return needed | {name: _IMPORT.sub("", source).replace(_FUTURE, "")}


@cache
def _source(module: str) -> str:
    return _FUTURE + "\n\n".join(modules(module.rpartition(".")[2]).values())


def program(
    steps: Callable[..., Iterable[Step]],
    *arguments: object,
    revert: str | None = None,
    **fields: Any,
) -> Command:
    """The arguments travel as their repr.

    With `revert`, the change undoes itself if it cuts the connection.
    """
    call = f"{steps.__name__}({', '.join(map(ascii, arguments))})"

    def text(mode: str) -> str:
        return (
            f"{_source(steps.__module__)}\n\n"
            f"result = outcome({mode!r}, lambda: {call}, {revert!r}){_END}"
        )

    confirm = text("confirm") if revert else None
    return Command(
        guard=text("guard"), script=text("script"), confirm=confirm, python=True, **fields
    )
