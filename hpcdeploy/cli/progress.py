"""Progress on standard error: a live line on a terminal, and plain lines when piped."""

import threading
import time
from typing import Self

from rich.console import Console
from rich.text import Text

_QUIET_SECONDS = 15


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._status = self._console.status("") if self._console.is_terminal else None
        self._doing, self._last_said = "", time.monotonic()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        if self._status:
            self._status.start()
        else:
            threading.Thread(target=self._break_silences, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._status:
            self._status.stop()

    def say(self, line: str) -> None:
        self._console.print(Text(line))
        self._last_said = time.monotonic()

    def doing(self, line: str) -> None:
        self._doing = line
        if self._status:
            self._status.update(Text(line, no_wrap=True, overflow="ellipsis"))

    def _break_silences(self) -> None:
        while not self._ended.wait(1):
            if self._doing and time.monotonic() - self._last_said > _QUIET_SECONDS:
                self.say(f"{self._doing} ...")
