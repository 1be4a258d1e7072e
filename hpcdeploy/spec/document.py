"""Reads YAML as plain text values with line numbers. The models decide what each value means."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.text import UNREADABLE
from hpcdeploy.spec.text import MAX_DEPTH, Place, read_text

MAX_VALUES = 1_000_000
# A long text counts as several, or aliases could multiply it.
_CHARACTERS_IN_A_VALUE = 64

KeyPath = tuple[str | int, ...]


class _Node(NamedTuple):
    value: "str | list[_Node] | dict[str, _Node] | None"
    line: int
    size: int = 1
    depth: int = 0


class Document:
    """A parsed file. `data` holds only text, None, lists and mappings."""

    def __init__(self, path: Path, text: str | None = None, tags: tuple[str, ...] = ()) -> None:
        """Reads the file, unless its `text` is given.

        A value with one of the `tags` is taken as if it had none.
        """
        self.path = path
        self._tags = (None, "tag:yaml.org,2002:str", *tags)
        self.problems: list[Problem] = []
        self._anchors: dict[str, _Node] = {}
        if text is None:
            text = read_text(path, "Check the path, or write a first file with `hpcdeploy init`.")
        self.text = text
        self._root = self._parse(text)
        self.data: Any = _plain(self._root)

    def problem(
        self,
        path: KeyPath,
        code: str,
        message: str,
        remedy: str,
        severity: Literal["error", "warning"] = "error",
    ) -> Problem:
        place = self.place(path)
        return place.problem(code, message, remedy, severity)._replace(
            path=".".join(map(str, path)) or None
        )

    def place(self, path: KeyPath) -> Place:
        """The line of `path`, or of the nearest key above it that the file has."""
        node = self._root
        for key in path:
            children: Any = node.value
            keys = range(len(children)) if isinstance(children, list) else children
            if not isinstance(keys, range | dict) or key not in keys:
                break
            node = children[key]
        return Place(str(self.path), node.line)

    def _refuse(self, line: int | None, code: str, message: str, remedy: str) -> BadInput:
        return BadInput(
            *self.problems, Problem(code, message, remedy, file=str(self.path), line=line)
        )

    def _parse(self, text: str) -> _Node:
        # Events, not yaml.compose: that recurses in C without a limit, and resolves 12:00:00 to a
        # number.
        events = yaml.parse(text, yaml.CBaseLoader)
        root = None
        try:
            for event in events:
                if isinstance(event, yaml.DocumentStartEvent):
                    node = self._node(next(events), events, 0)
                    if root and node.value is not None:
                        raise self._refuse(
                            node.line,
                            "syntax",
                            "A second document starts here.",
                            "Remove the `---`.",
                        )
                    root = root or node
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.encode().count(b"\n", 0, error.position) + 1
            raise self._refuse(
                line, "syntax", "The line holds a control character.", "Delete it."
            ) from None
        return root or _Node(None, 1)

    def _too_deep(self, line: int) -> BadInput:
        return self._refuse(
            line, "limit", f"Values nest more than {MAX_DEPTH} deep.", "Check the brackets."
        )

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> BadInput:
        lines = re.split(r"\r\n?|\n", text)
        index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        column = error.problem_mark.column if error.problem_mark else 0
        if "nesting depth" in str(error.problem):
            return self._too_deep(index + 1)
        message, remedy = (
            f"Not valid YAML: {error.problem}.",
            "Check the indentation, quotes and brackets.",
        )
        if error.context_mark and error.context_mark.line < index:
            remedy = (
                "Check the indentation, quotes and brackets from line "
                f"{error.context_mark.line + 1} on."
            )
        if "\t" in lines[index][: len(lines[index]) - len(lines[index].lstrip())]:
            message, remedy = "The line is indented with a tab.", "Indent with spaces."
        elif pasted := [
            n for n in range(max(index - 1, 0), index + 1) if "\xa0" in lines[n].partition("#")[0]
        ]:
            index, message = (
                pasted[0],
                "The line holds a no-break space, as text from a web page does.",
            )
            remedy = "Replace it with a plain space."
        elif glued := [
            n
            for n in range(max(index - 1, 0), index + 1)
            if re.match(r" *[a-z_]+:[^\s/]", lines[n])
        ]:
            index, message, remedy = (
                glued[0],
                "No space follows the key's colon.",
                "Write `key: value`.",
            )
        elif lines[index].startswith("```"):
            message, remedy = "The line is a Markdown fence.", "Delete it."
        elif lines[index][column : column + 1] in ("[", "{") and "flow" in (error.context or ""):
            remedy = 'Inside [...] or {...}, put quotes around a value with brackets: "node[1-3]".'
        return self._refuse(index + 1, "syntax", message, remedy)

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                message = f"No anchor &{event.anchor} is complete before this line."
                raise self._refuse(
                    line, "syntax", message, "Define it above, or quote text that starts with *."
                )
            node = self._anchors[event.anchor]
        elif event.tag not in self._tags:
            raise self._refuse(
                line, "syntax", "YAML tags are not supported.", "Quote text that starts with !."
            )
        elif isinstance(event, yaml.ScalarEvent):
            if UNREADABLE in event.value:
                message = "The value has a character that is not UTF-8."
                place = Place(str(self.path), line)
                self.problems.append(place.problem("encoding", message, "Save the file as UTF-8."))
            empty = event.implicit[0] and event.value in ("", "~", "null", "Null", "NULL")
            node = _Node(
                None if empty else event.value, line, 1 + len(event.value) // _CHARACTERS_IN_A_VALUE
            )
        elif depth < MAX_DEPTH:
            node = self._collection(event, events, depth)
        else:
            raise self._too_deep(line)
        if depth + node.depth > MAX_DEPTH:
            raise self._too_deep(line)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, start: Any, events: Iterator[Any], depth: int) -> _Node:
        line, size, children = start.start_mark.line + 1, 1, []
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            children.append(self._node(event, events, depth + 1))
            size += children[-1].size
            if size > MAX_VALUES:
                message = (
                    f"The file holds more than {MAX_VALUES:,} values once its aliases are expanded."
                )
                raise self._refuse(
                    event.start_mark.line + 1,
                    "limit",
                    message,
                    "Use fewer aliases, and name hosts by range.",
                )
        value = children if isinstance(start, yaml.SequenceStartEvent) else self._mapping(children)
        return _Node(value, line, size, 1 + max((child.depth for child in children), default=0))

    def _mapping(self, children: list[_Node]) -> dict[str, _Node]:
        own: dict[str, _Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._refuse(
                    key.line, "syntax", "A key must be plain text.", "Put quotes around it."
                )
            if key.value in own:
                message = (
                    f"{key.value!r} is given twice, on lines {own[key.value].line} and {key.line}."
                )
                self.problems.append(
                    Problem(
                        "duplicate-key",
                        message,
                        "Keep one.",
                        file=str(self.path),
                        line=key.line,
                        path=key.value,
                    )
                )
            own[key.value] = value._replace(line=key.line)
        if merge := own.pop("<<", None):
            merged: dict[str, _Node] = {}
            for source in reversed(merge.value) if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    raise self._refuse(
                        merge.line, "syntax", "`<<` merges mappings only.", "Write `<<: *anchor`."
                    )
                merged |= source.value
            return merged | own
        return own


def _plain(node: _Node) -> Any:
    if isinstance(node.value, dict):
        return {key: _plain(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_plain(child) for child in node.value]
    return node.value
