"""How long work tells what it is at."""

from collections.abc import Callable
from typing import Protocol


class Progress(Protocol):
    def say(self, line: str) -> None:
        """A line that stays."""

    def doing(self, line: str) -> None:
        """What is going on now. The next one replaces it."""


class Saying:
    """Tells the lines that stay, and drops the rest."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    def say(self, line: str) -> None:
        self._say(line)

    def doing(self, line: str) -> None:
        pass
