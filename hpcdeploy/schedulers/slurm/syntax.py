"""Reads slurm.conf and its kin as Slurm does: comments, continuations, key=value and DEFAULT.

The rules are those of Slurm's parse_config.c, and of its read_config.c for nodes and partitions.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hpcdeploy.base.problems import BadInput
from hpcdeploy.spec.text import Place

_PAIR = re.compile(r'\s*([A-Za-z0-9_.]+)\s*[-*+/]?=\s*(?:"([^"]*)"|(\S+)|$)(?:\s|$)', re.ASCII)
_BEFORE_COMMENT = re.compile(r"(?:[^\\#]+|\\.?)*+")
_INCLUDE = re.compile(r"\s*include\s+([^\s=]\S*)\s*", re.IGNORECASE)
# The rest of a line belongs to the thing that these keys name.
_RECORDS = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname")
# A partition has these only if its own line says so.
NOT_INHERITED = (
    "disablerootjobs",
    "exclusivetopo",
    "exclusiveuser",
    "powerdownonidle",
    "selecttypeparameters",
    "suspendtime",
)


class Value(NamedTuple):
    # As the file spells it.
    key: str
    text: str
    place: Place


# By the key in lower case.
Table = dict[str, Value]


class Line(NamedTuple):
    pairs: list[Value]
    # Without its comment, and with its continuations.
    text: str
    place: Place
    # The file that it includes. Such a line has no pairs.
    include: str | None = None


class Record(NamedTuple):
    """A setting, or nodes or a partition with all their keys."""

    # The first key, in lower case.
    kind: str
    head: Value
    own: Table
    # With those that come from DEFAULT lines.
    values: Table


def lines(text: str, file: str = "", skip_broken: bool = False) -> Iterator[Line]:
    """Raises BadInput at a line that Slurm could not read, unless those are to be skipped."""
    for number, line in _logical_lines(text):
        place, plain = Place(file, number), _unescaped(line).rstrip()
        if include := _INCLUDE.fullmatch(plain):
            yield Line([], line.strip(), place, include[1])
            continue
        if not skip_broken:
            _refuse_unseen_characters(plain, place)
        try:
            yield Line(_pairs(plain, place), line.strip(), place)
        except BadInput:
            if not skip_broken:
                raise


def table(pairs: Iterable[Value]) -> Table:
    return {value.key.lower(): value for value in pairs}


def records(found: Iterable[Line]) -> Iterator[Record]:
    defaults: dict[str, Table] = {"nodename": {}, "partitionname": {}}
    for line in found:
        for index, head in enumerate(line.pairs):
            kind = head.key.lower()
            if kind not in _RECORDS:
                yield Record(kind, head, {}, {})
                continue
            own = table(line.pairs[index + 1 :])
            if kind in defaults and head.text.lower() == "default":
                defaults[kind] |= own
            elif kind == "nodename":
                yield Record(kind, head, own, _of_node(own, defaults[kind]))
            else:
                inherited = {
                    key: value
                    for key, value in defaults.get(kind, {}).items()
                    if key not in NOT_INHERITED
                }
                yield Record(kind, head, own, inherited | own)
            break


def _of_node(own: Table, defaults: Table) -> Table:
    """`Procs` comes as `cpus`, and `Feature` as `features`."""
    values = defaults | own
    # Even the CPUs of a DEFAULT line win over the node's own Procs.
    if procs := values.pop("procs", None):
        values.setdefault("cpus", procs)
    feature = values.pop("feature", None)
    if feature and ("feature" in own or "features" not in own):
        values["features"] = feature
    return values


def number(text: str) -> int | None:
    """As C's strtoul reads it: 010 is eight."""
    for form, base in (
        ("0[xX][0-9a-fA-F]{1,15}", 16),
        ("0[0-7]{0,20}", 8),
        ("[1-9][0-9]{0,17}", 10),
    ):
        if re.fullmatch(form, text):
            return int(text, base)
    return None


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines without comments and with their continuations, each under the number of its first."""
    parts: list[str] = []
    for number, raw in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        line = found[0].rstrip() if (found := _BEFORE_COMMENT.match(raw)) else ""
        continues = (len(line) - len(line.rstrip("\\"))) % 2
        parts.append(line[:-1] if continues else line)
        if not continues:
            if (joined := "".join(parts)).strip():
                yield number - len(parts) + 1, joined
            parts = []


def _unescaped(line: str) -> str:
    return re.sub(r"\\(.)", r"\1", line)


def _refuse_unseen_characters(line: str, place: Place) -> None:
    if re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]", line):
        raise BadInput(place.problem("syntax", "The line holds a control character.", "Delete it."))
    if "\xa0" in line:
        message = "The line holds a no-break space, as text from a web page does."
        raise BadInput(place.problem("syntax", message, "Replace it with a plain space."))


def _pairs(line: str, place: Place) -> list[Value]:
    pairs: list[Value] = []
    position = 0
    while position < len(line):
        if not (pair := _PAIR.match(line, position)):
            raise BadInput(
                place.problem("syntax", *_why_not(line, pairs[0].key if pairs else None))
            )
        pairs.append(Value(pair[1], pair[2] or pair[3] or "", place))
        position = pair.end()
    return pairs


def _why_not(line: str, first_key: str | None) -> tuple[str, str]:
    # The line itself stays out of the message, since it may hold a password.
    if "{{" in line or "{%" in line:
        return (
            "The line is part of a template.",
            "Give the file that the template made, from a host's /etc/slurm.",
        )
    if line.lstrip().startswith("```"):
        return "The line is a Markdown fence.", "Delete it."
    if first_key:
        message = f"The line of {first_key} has a word that is not `Key=value`."
        return message, "Put quotes around a value with spaces, and # before a comment."
    return "Slurm cannot read this line.", "Write it as `Key=value`, or put # before a comment."
