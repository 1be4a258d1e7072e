"""The remedies of error messages."""

from __future__ import annotations

import re
from collections.abc import Iterable

# More than any section of the file has keys, and less than a large site has names.
_MOST = 100


def closest(word: str, choices: Iterable[str]) -> str | None:
    import difflib

    by_key = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:80], by_key, n=1)
    return by_key[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str], otherwise: str = "Declare it first.") -> str:
    choices = list(choices)
    if match := closest(word, choices):
        return f"Did you mean {match!r}?"
    more = f" and {len(choices) - _MOST:,} more" if len(choices) > _MOST else ""
    return f"Choose from {', '.join(choices[:_MOST])}{more}." if choices else otherwise


def sentences(error: Exception) -> tuple[str, str]:
    """A parser's error as message and remedy: the remedy is its last sentence."""
    # A dot that stands alone is a character in a list, and ends no sentence.
    *message, remedy = re.split(r"(?<=\S\.) ", str(error))
    return " ".join(message), remedy
