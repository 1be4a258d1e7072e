"""Progress on standard error: a live line on a terminal, and plain lines when piped."""

import time
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.text import Text

_QUIET_SECONDS = 15


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._status = self._console.status("") if self._console.is_terminal else None
        self._last = time.monotonic()

    def __enter__(self) -> Self:
        if self._status:
            self._status.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._status:
            self._status.stop()

    def say(self, line: str) -> None:
        self._console.print(Text(line))
        self._last = time.monotonic()

    def doing(self, line: str) -> None:
        if self._status:
            self._status.update(Text(line, no_wrap=True, overflow="ellipsis"))
        elif time.monotonic() - self._last > _QUIET_SECONDS:
            self.say(f"{line} ...")
