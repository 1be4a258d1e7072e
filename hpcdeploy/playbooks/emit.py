"""Writes YAML as Ansible and ansible-lint want it."""

from typing import Any

import yaml


class Literal(str):
    """Text that Ansible must not treat as a template."""


class _WithoutAliases(yaml.representer.SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _Dumper(_WithoutAliases, yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


class _MapDumper(_WithoutAliases, yaml.CSafeDumper):
    """Several times as fast, but it cannot indent a list. The inventory is large, and has none."""


def _text(dumper: _WithoutAliases, text: str) -> yaml.Node:
    style = None
    if "{{" in text:
        style = "|" if "\n" in text else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_WithoutAliases.add_representer(str, _text)
_WithoutAliases.add_representer(
    Literal, lambda dumper, text: dumper.represent_scalar("!unsafe", str(text), style='"')
)


def to_yaml(data: Any) -> bytes:
    """A list gets an empty line between its items."""
    pieces = [[item] for item in data] if isinstance(data, list) and data else [data]
    dumper = _Dumper if isinstance(data, list) else _MapDumper
    dumped = [
        yaml.dump(piece, Dumper=dumper, sort_keys=False, allow_unicode=True, width=1000)
        for piece in pieces
    ]
    return ("---\n" + "\n".join(dumped)).encode()
