"""Every command that a message names exists where the message is read."""

import ast
import re
import shlex

import pytest
import typer

from hpcdeploy.agent.users import arguments
from hpcdeploy.base.problems import BadInput
from tests import surface
from tests.support import ROOT

PACKAGE = ROOT / "hpcdeploy"
# What these say is read on a login host, by a user.
FOR_USERS = ("agent/users/", "agent/jobs/", "agent/watch/", "agent/schedulers/slurm_causes")
# Stands for what an f-string fills in.
VALUE = "1"
FIRST_WORDS = {name.split()[0] for name in surface.commands()}


def texts(node):
    """Without docstrings."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(
            part.value if isinstance(part, ast.Constant) else VALUE for part in node.values
        )
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


def messages():
    for file in sorted(PACKAGE.rglob("*.py")):
        source = file.read_text()
        if "`" in source or " --" in source:
            for text in texts(ast.parse(source)):
                yield file.relative_to(PACKAGE).as_posix(), text


def named_commands(text):
    for quoted in re.findall("`([^`]+)`", text):
        first, *rest = quoted.split() or [""]
        if first == "hpcdeploy" and rest:
            yield shlex.split(quoted)[1:]
        elif first in FIRST_WORDS and ":" not in quoted:
            yield shlex.split(quoted)


def as_admin(words):
    """A remedy may leave out the cluster file and other values, but no name may be wrong."""
    if words[0] in ("submit", "sweep", "job"):
        return as_user(words)
    if words[0] in ("--help", VALUE):
        return None
    commands = surface.commands()
    length = 1 if words[0] in commands else 2
    name = " ".join(words[:length])
    if name not in commands:
        assert words[0] in FIRST_WORDS, "no such command"
        assert words[1:] in ([], [VALUE]), "no such command"
        return None
    rest = [word for word in words[length:] if word != "--help"]
    try:
        commands[name].make_context(name, rest)
    except typer.TyperException as error:
        if not re.search("^Missing|requires an argument", error.format_message()):
            raise
    return None


def as_user(words):
    assert words[0] in ("submit", "sweep", "job", "image"), "not on a login host"
    if words[0] == "image":
        assert words[1] == "pull", "not on a login host"
        arguments.read_image_pull([*words[1:], *([] if words[2:] else ["name"])])
        return
    flags = {word.partition("=")[0] for word in words if re.match(r"--?\w", word)}
    assert "--" in words or flags <= surface.flags()[words[0]].keys(), "no such flag"
    if words[0] == "job" and words[1:] and words[1] != VALUE:
        needs_id = words[1] != "list" and all(word.startswith("-") for word in words[2:])
        arguments.read([*words, *([VALUE] if needs_id else [])])


def fault(words, is_for_users):
    try:
        (as_user if is_for_users else as_admin)(words)
    except (AssertionError, BadInput, typer.TyperException) as error:
        return f"`{shlex.join(words)}`: {error}"
    return None


def test_every_command_and_flag_that_a_message_names_exists_where_it_is_read():
    flags = {flag for own in surface.flags().values() for flag in own}
    faults = []
    seen = 0
    for file, text in messages():
        is_for_users = file.startswith(FOR_USERS) and "admin" not in text
        for words in named_commands(text):
            seen += 1
            if found := fault(words, is_for_users):
                faults.append(f"{file}: {found}")
        advised = re.findall(r"\b(?:Pass|Use|Give|Add) `?(--[a-z-]+)", text)
        faults += [f"{file}: no command has {flag}" for flag in advised if flag not in flags]
    assert faults == []
    assert seen > 100


@pytest.mark.parametrize(
    ("text", "is_for_users"),
    [
        ("Run `hpcdeploy deploy`.", False),
        ("Run `node undrain`.", False),
        ("Run `apply --force`.", False),
        ("Run `hpcdeploy apply`.", True),
        ("Run `hpcdeploy image list`.", True),
        ("Run `job explain 7`.", True),
        ("Run `submit --memory 1G`.", True),
    ],
)
def test_a_wrong_command_is_caught(text, is_for_users):
    (words,) = named_commands(text)
    assert fault(words, is_for_users)
