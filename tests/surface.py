"""What programs can rely on: commands, flags, keys of the cluster file, the Python API and the
shape of JSON.
"""

import argparse
import dataclasses
import inspect
import shlex

import hpcdeploy
from hpcdeploy.agent.users import arguments
from hpcdeploy.cli.app import program
from hpcdeploy.spec.models import json_schema

REQUIRED = "(required)"
_ROOT = program()
(_USERS,) = (action.choices for action in arguments.parser()._actions if action.choices)


def _leaves(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _leaves(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def commands():
    return dict(_leaves(_ROOT))


def _default(value, required=False):
    return REQUIRED if required else repr(str(value) if hasattr(value, "__fspath__") else value)


def flags():
    """{command: {flag, or an argument's place: its default}}, with the commands that only job
    scripts call.
    """
    found = {}
    for name, command in commands().items():
        places = [p for p in command.params if p.param_type_name == "argument"]
        found[name] = {
            key: _default(p.default, p.required)
            for p in command.params
            for key in ([str(places.index(p) + 1)] if p in places else p.opts)
        }
    for name, parser in _USERS.items():
        places = [a for a in parser._actions if not a.option_strings]
        found[name] = {
            key: _default(a.default, a.required and a.nargs != argparse.REMAINDER)
            for a in parser._actions
            for key in a.option_strings or [str(places.index(a) + 1)]
        }
    return found


def keys():
    """{section: {key: its default}} of the cluster file. A section is named by its path."""
    schema, found = json_schema(), {}

    def walk(node, path):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for key, child in node.get("properties", {}).items():
            required = key in node.get("required", ())
            found.setdefault(".".join(path), {})[key] = _default(child.get("default"), required)
            walk(child, (*path, key))
        for child in (*node.get("anyOf", ()), node.get("items")):
            walk(child or {}, path) if child else None
        for child in (
            node.get("additionalProperties"),
            *node.get("patternProperties", {}).values(),
        ):
            walk(child, (*path, "*")) if isinstance(child, dict) else None

    walk(schema, ())
    return found


def api():
    """{name: {field, or a parameter and its place: its default}}"""
    found = {}
    for name in hpcdeploy.__all__:
        thing = getattr(hpcdeploy, name)
        if inspect.isfunction(thing):
            found[name] = {
                p.name if p.kind == p.KEYWORD_ONLY else f"{place} {p.name}": _default(
                    p.default, p.default is p.empty
                )
                for place, p in enumerate(inspect.signature(thing).parameters.values(), 1)
            }
        elif dataclasses.is_dataclass(thing):
            found[name] = {
                field.name: ""
                for field in dataclasses.fields(thing)
                if not field.name.startswith("_")
            }
        else:
            found[name] = dict.fromkeys(getattr(thing, "_fields", None) or vars(thing()), "")
    return found


def whole():
    return {"flags": flags(), "keys": keys(), "api": api()}


def calls(line):
    """The arguments of each hpcdeploy command in a line of shell."""
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    commands = [[]]
    for word in words:
        commands.append([]) if word in ("&&", "|", ";", ">") else commands[-1].append(word)
    return [command[1:] for command in commands if command[:1] == ["hpcdeploy"]]


def parse(words):
    """Raises unless the program takes these arguments. Nothing is run."""
    if words[0] in _USERS:
        arguments.read(words)
    elif words[0].startswith("-"):
        assert words[0] in (flag for parameter in _ROOT.params for flag in parameter.opts)
    else:
        length = 1 if words[0] in commands() else 2
        commands()[" ".join(words[:length])].make_context(words[0], words[length:])
