"""A plan as people read it."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.wrapping import bulleted, width_of, wrapped
from hpcdeploy.operations import plan_words
from hpcdeploy.operations.changes import Change

_STYLES = {"create": "green", "update": "yellow", "remove": "red"}
_TOPIC_WIDTH = 14


class PlanPrinter:
    def __init__(self, stderr: bool = False) -> None:
        self._console = Console(highlight=False, soft_wrap=True, stderr=stderr)
        self._width = width_of(self._console.file)

    def line(self, text: str = "", style: str = "") -> None:
        self._console.print(Text(wrapped(text, self._width), style))

    def bullets(self, head: str, items: list[str], style: str = "") -> None:
        if items:
            self.line(bulleted(head, items), style)

    def overview(self, changes: Sequence[Change]) -> None:
        for group in plan_words.overview(changes):
            self.line(f"On {group.hosts}:", "bold")
            for topic, work in group.work.items():
                start = f"  {topic:{_TOPIC_WIDTH - 1}} "
                self._console.print(Text(wrapped(work, self._width, start, " " * len(start))))

    def diffs(self, changes: Sequence[Change]) -> None:
        for change in changes:
            verb, thing = plan_words.phrase(change)
            title = f"{verb.capitalize()} {thing} on {fold(change.hosts)}"
            self.line(title, _STYLES[change.action])
            for line in change.diff.splitlines():
                style = {"+": "green", "-": "red"}.get(line[:1], "dim")
                # A host's file may hold anything, and the terminal is not to act on it.
                plain = "".join(c if c.isprintable() else " " for c in line.expandtabs())
                self._console.print(Text(f"    {plain}", style))
