"""Writes YAML as Ansible and ansible-lint want it."""

from typing import Any

import yaml


class Literal(str):
    """Text that Ansible must not treat as a template."""


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    style = None
    if "{{" in text:
        style = "|" if "\n" in text else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(
    Literal, lambda dumper, text: dumper.represent_scalar("!unsafe", str(text), style='"')
)


def to_yaml(data: Any) -> bytes:
    """A list gets an empty line between its items."""
    pieces = [[item] for item in data] if isinstance(data, list) and data else [data]
    dumped = [
        yaml.dump(piece, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
        for piece in pieces
    ]
    return ("---\n" + "\n".join(dumped)).encode()
