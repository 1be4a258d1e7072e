"""Slurm-style host ranges, such as `gpu[01-64,70],login1`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

MAX_HOSTS = 100_000
# In all the lists of one file together.
MAX_NAMES = 2_000_000
_TERM = re.compile(r"(?:[^,\s\[\]]+|\[[^\[\]]*\])+")
_SPAN = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_END_NUMBER = re.compile(r"(.*[^0-9])([0-9]{1,18})()")
_LAST_NUMBER = re.compile(r"(.*[^0-9])([0-9]{1,18})([^0-9]*)")


def terms(text: str) -> list[str]:
    """Split at the commas and spaces that lie outside brackets."""
    if _TERM.sub("", text).strip(", \t\n"):
        raise ValueError(
            f"The brackets in {text[:80]!r} do not match. Write a range as node[01-16]."
        )
    return _TERM.findall(text)


def _patterns(text: str) -> list[list[str]]:
    """Each term as fixed text and bracket contents, by turns."""
    patterns = [re.split(r"\[(.*?)\]", term) for term in terms(text)]
    for parts in patterns:
        if len(parts) > 1 and sum(map(len, parts[::2])) + len(parts) // 2 > 255:
            raise ValueError(f"{text[:80]!r} makes names that are too long. Check the range.")
    return patterns


def count(text: str) -> int:
    return sum(
        math.prod(sum(len(span) for span, _ in _spans(part)) for part in parts[1::2])
        for parts in _patterns(text)
    )


def expand(text: str) -> list[str]:
    """List the hosts. They are counted first, so that a huge range is refused without being built."""
    names = expand_words(text)
    for name in names:
        if not is_name(name):
            raise ValueError(
                f"{name[:80]!r} is not a host name. Use up to 64 letters, digits, dots and hyphens."
            )
    return names


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def expand_words(text: str) -> list[str]:
    """As `expand`, for what need not be host names, such as addresses and device files."""
    if count(text) > MAX_HOSTS:
        raise ValueError(f"{text[:80]!r} names more than {MAX_HOSTS:,} hosts. Check the range.")
    names = []
    for parts in _patterns(text):
        choices = [
            [f"{number:0{width}}" for span, width in _spans(part) for number in span]
            if index % 2
            else [part]
            for index, part in enumerate(parts)
        ]
        names += ["".join(choice) for choice in itertools.product(*choices)]
    return names


def _spans(text: str) -> list[tuple[range, int]]:
    spans = []
    for piece in text.split(","):
        match = _SPAN.fullmatch(piece)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(
                f"[{text[:80]}] is not a range of numbers. "
                "Write it from low to high, as [01-16,20]."
            )
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans


def fold(names: Iterable[str]) -> str:
    """As `node[1-4]`, or `rack[1-2]node[1-4]` where the last two numbers both vary."""
    alike: dict[tuple[str, str], list[str]] = {}
    for term in compact(set(names)):
        inner, bracket, rest = term.partition("[")
        if bracket and (outer := _LAST_NUMBER.fullmatch(inner)):
            alike.setdefault((outer[1], f"{outer[3]}[{rest}"), []).append(f"n{outer[2]}")
        else:
            alike[term, ""] = []
    return ",".join(
        stem + "".join(compact(numbers))[1:] + tail for (stem, tail), numbers in alike.items()
    )


def ranges(names: Iterable[str], inside: bool = False) -> list[str]:
    """Ranges that expand to the names in their order.

    Only a name's last number is folded, and only at its end unless `inside`.
    """
    pattern = _LAST_NUMBER if inside else _END_NUMBER
    found = []
    matches = ((name, pattern.fullmatch(name)) for name in names)
    for _, run in itertools.groupby(
        matches, lambda pair: pair[1].group(1, 3) if pair[1] else object()
    ):
        (name, first), *rest = run
        if not first or not rest:
            found.append(name)
            continue
        spans = [[first[2], first[2]]]
        for number in (match[2] for _, match in rest if match):
            if number == f"{int(spans[-1][1]) + 1:0{len(spans[-1][0])}}":
                spans[-1][1] = number
            else:
                spans.append([number, number])
        found.append(
            f"{first[1]}[{','.join(a if a == b else f'{a}-{b}' for a, b in spans)}]{first[3]}"
        )
    return found


def compact(names: Iterable[str]) -> list[str]:
    """`ranges`, in the order that gives the fewest."""

    def key(name: str) -> tuple[list[str | int], str, int, str]:
        stem, number, tail = (
            match.groups() if (match := _LAST_NUMBER.fullmatch(name)) else (name, "", "")
        )
        return natural(stem), f"{stem} {tail}", len(number), number

    return ranges(sorted(names, key=key), inside=True)


def brief(names: Iterable[str]) -> str:
    """For a message: in ranges, and cut short if they are many."""
    names = list(names)
    text = ",".join(compact(names))
    return (
        text
        if len(text) <= 120
        else f"{text[:100].rpartition(',')[0] or text[:100]},... ({len(names):,} in all)"
    )


def natural(name: str) -> list[str | int]:
    """A sort key that puts node2 before node10."""
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))
    ]
