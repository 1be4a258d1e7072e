"""Slurm-style host ranges, such as `gpu[01-64,70],login1`."""

import itertools
import math
import re
from collections.abc import Iterable

MAX_HOSTS = 100_000
_TERM = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_SPAN = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def terms(text: str) -> list[str]:
    """Split at the commas and spaces that lie outside brackets."""
    if _TERM.sub("", text).strip(", \t\n"):
        raise ValueError(f"The brackets in {text!r} do not match. Write a range as node[01-16].")
    return _TERM.findall(text)


def _patterns(text: str) -> list[list[str]]:
    """Each term as fixed text and bracket contents, by turns."""
    return [re.split(r"\[(.*?)\]", term) for term in terms(text)]


def count(text: str) -> int:
    return sum(
        math.prod(sum(len(span) for span, _ in _spans(part)) for part in parts[1::2]) for parts in _patterns(text)
    )


def expand(text: str) -> list[str]:
    """List the names. They are counted first, so that a huge range is refused without being built."""
    if count(text) > MAX_HOSTS:
        raise ValueError(f"{text[:80]!r} names more than {MAX_HOSTS:,} hosts. Check the range.")
    names = []
    for parts in _patterns(text):
        choices = [
            [f"{number:0{width}}" for span, width in _spans(part) for number in span] if index % 2 else [part]
            for index, part in enumerate(parts)
        ]
        names += ["".join(choice) for choice in itertools.product(*choices)]
    for name in names:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name[:80]!r} is not a host name. Use up to 64 letters, digits, dots and hyphens.")
    return names


def _spans(text: str) -> list[tuple[range, int]]:
    spans = []
    for piece in text.split(","):
        match = _SPAN.fullmatch(piece)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"[{text}] is not a range of numbers. Write it from low to high, as [01-16,20].")
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans


def fold(names: Iterable[str]) -> str:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    return str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))


def natural(name: str) -> list[str | int]:
    """A sort key that puts node2 before node10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
