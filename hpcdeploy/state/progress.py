"""How long work tells what it is at."""

from typing import Protocol


class Progress(Protocol):
    def say(self, line: str) -> None:
        """A line that stays."""

    def doing(self, line: str) -> None:
        """What is going on now. The next one replaces it."""
