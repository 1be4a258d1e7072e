"""Reads a trial's values from what it prints."""

from __future__ import annotations

import math
import re

# What may stand before a number: a quote, as from Hugging Face's Trainer, or a repr's name.
_WRAPPING = r"(?:[\"']|(?:tensor|array|np\.float\d+)\()?"
_NOT_FINITE = r"nan\b|-?inf(?:inity)?\b"
_NUMBER = r"[-+]?(?:\d+(?:,\d+)+(?:\.\d+)?|\.?\d[\d.]*)(?:e[-+]?\d+)?"
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,})")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# The word before the name, unless that word is itself a value.
_WORD_BEFORE = re.compile(r"(?<![\w=./-])(?<!\d: )([A-Za-z]+) $|\d: ([A-Za-z]+) $")
# These make it another metric, as `val_` does in `val_loss`.
_OTHER = re.compile(r"train(ing)?|val(id(ation)?)?|eval|test|best|min|max|avg|average|mean")
_BY_PATTERN = "give --metric-pattern"


def pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    if groups != 1:
        raise ValueError(f"{text!r} needs one group in parentheses, around the value")
    return text


def number(text: str) -> float:
    """A ValueError says what is wrong with it."""
    # A pattern such as `loss (\S+)` also takes what ends the value.
    text = text.rstrip(",;|)]}") or text
    plain = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    try:
        return float(plain.rstrip("."))
    except ValueError:
        why = "where the comma could mean two things" if "," in text else "which is no number"
        raise ValueError(f"it printed {text[:40]}, {why}") from None


class Reader:
    def __init__(self, metric: str, own_pattern: str | None) -> None:
        self._metric = metric
        self._is_by_name = not own_pattern
        # With only a space between them, a whole number is more often something else.
        sign = rf"[\"']?[ \t]*[=:][ \t]*{_WRAPPING}|[ \t]+(?=[-+]?[\d,]*\.\d|\d+e|{_NOT_FINITE})"
        by_name = rf"(?i)(?<![\w./-]){re.escape(metric)}(?:{sign})({_NOT_FINITE}|{_NUMBER})"
        self._pattern = re.compile(own_pattern or by_name)
        # The word before the name, and the value.
        self._found: list[tuple[str, str]] = []

    def read(self, line: str) -> None:
        line = _COLOUR.sub("", line)
        for found in self._pattern.finditer(line):
            before = line[max(found.start() - 40, 0) : found.start()]
            word = _WORD_BEFORE.search(before) if self._is_by_name else None
            self._found.append((word[0].split()[-1].lower() if word else "", found[1] or ""))

    def texts(self) -> list[str]:
        """All values, in order. A ValueError says that several metrics have this name."""
        found = self._found
        if any(not word for word, _ in found):
            found = [(word, text) for word, text in found if not _OTHER.fullmatch(word)]
        words = [word for word, _ in found]
        # As in `final loss:`, once at the end.
        if words and words.count(words[-1]) == 1 and "" in words:
            words.pop()
        if len(kinds := sorted(set(words) - {"final"})) > 1:
            names = " and ".join(f"`{f'{word} {self._metric}'.strip()}`" for word in kinds[:3])
            raise ValueError(f"it printed {names}; name one with --metric, or {_BY_PATTERN}")
        return [text for _, text in found]

    def outcome(self) -> tuple[float | None, str]:
        """The last value, or why there is none."""
        try:
            if not (texts := self.texts()):
                what = f"no `{self._metric}=VALUE`" if self._is_by_name else "no such pattern"
                return None, f"it printed {what}"
            value = number(texts[-1])
        except ValueError as error:
            return None, str(error)
        return (value, "") if math.isfinite(value) else (None, f"{self._metric} is {texts[-1]}")
