"""Whom an operation tells how it is getting on."""

import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from hpcdeploy.base.durations import spoken
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.wrapping import for_stream

if TYPE_CHECKING:
    from hpcdeploy.operations.changes import Change

_QUIET_SECONDS = 15


class Listener:
    """Writes plain lines to standard error, and asks nobody."""

    def __init__(self) -> None:
        self._doing = ""
        self._started = time.monotonic()
        self._last_said = time.monotonic()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._break_silences, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def say(self, line: str) -> None:
        """A line that stays."""
        _print(for_stream(line, sys.stderr))
        self._doing = "Still working"
        self._last_said = time.monotonic()

    def doing(self, line: str) -> None:
        """What is going on now. The next one replaces it."""
        self._doing = line

    def warn(self, problems: Sequence[Problem]) -> None:
        """Warnings that are worth reading before the work starts. The result has them too."""

    def confirm(self, what: str, changes: Sequence["Change"] = ()) -> None:
        """Raises unless someone agrees. `what` is a sentence without its full stop, or a list."""
        raise BadInput(Problem("confirm", stated(what), "Pass yes=True."))

    def _break_silences(self) -> None:
        while not self._ended.wait(1):
            if self._doing and time.monotonic() - self._last_said > _QUIET_SECONDS:
                elapsed = spoken(time.monotonic() - self._started)
                _print(f"{self._doing} ... ({elapsed} in all)")
                self._last_said = time.monotonic()


def _print(line: str) -> None:
    """In one write, so that another thread's line cannot come before its end."""
    print(f"{line}\n", end="", file=sys.stderr, flush=True)


def stated(what: str) -> str:
    return what if "\n" in what else f"{what}."
