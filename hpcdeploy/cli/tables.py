"""Check results as people read them."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from hpcdeploy.agent.health.result import Result
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.wrapping import width_of, wrapped
from hpcdeploy.state.words import listing

_STYLES = {"pass": "green", "skip": "dim", "warn": "yellow", "fail": "bold red"}
_COUNTED = {"pass": "passed", "fail": "failed", "warn": "warned", "skip": "skipped"}
_MARGIN = " " * 6


def print_checks(results: Sequence[Result], with_passed: bool = False) -> None:
    """The failures come last, where they stay on the screen."""
    console = Console(highlight=False, soft_wrap=True)
    width = width_of(sys.stdout)
    rows = results if with_passed else _worth_a_row(results)
    for row in sorted(rows, key=lambda row: list(_STYLES).index(row.status)):
        label = Text(row.status.upper(), _STYLES[row.status])
        where = f"{row.id}  {fold(row.hosts)}"
        finding = " ".join(filter(None, (row.message, row.remedy)))
        # In a pipe each finding is one line, so that grep works.
        if not sys.stdout.isatty() or len(_MARGIN + where + finding) + 2 <= width:
            console.print(label, Text(f" {where}  {finding}"))
            continue
        console.print(label, Text(wrapped(where, width, _MARGIN, _MARGIN)[len(_MARGIN) - 1 :]))
        for text in filter(None, (row.message, row.remedy)):
            console.print(Text(wrapped(text, width, _MARGIN, _MARGIN)))
    console.print(Text(wrapped(_summary(results), width)))


def _worth_a_row(results: Sequence[Result]) -> list[Result]:
    """Checks that were skipped for one reason share a row."""
    skipped: dict[Result, list[str]] = {}
    for result in results:
        if result.status == "skip":
            skipped.setdefault(replace(result, id=""), []).append(result.id)
    return [
        *(replace(result, id=", ".join(ids)) for result, ids in skipped.items()),
        *(result for result in results if result.status in ("warn", "fail")),
    ]


def _summary(results: Sequence[Result]) -> str:
    counts = Counter[str](result.status for result in results)
    if len(results) == counts["pass"] == 1:
        return f"The check {results[0].id} passed."
    if results and len(results) == counts["pass"]:
        groups = dict.fromkeys(result.id.partition(".")[0] for result in results)
        return f"All {len(results)} checks passed: {listing(list(groups))}."
    said = [f"{counts[status]} {word}" for status, word in _COUNTED.items() if counts[status]]
    return f"Checks: {', '.join(said) or 'none ran'}."
