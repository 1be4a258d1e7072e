"""The files of containers/."""

import json
import shlex
from functools import cache
from pathlib import Path

import jinja2


def folder() -> Path:
    # A package of its own, because the folder lies outside hpcdeploy/ in a checkout and inside it
    # in a wheel.
    return Path(__import__("hpcdeploy.containers", fromlist=["__path__"]).__path__[0])


def read(name: str) -> str:
    return (folder() / name).read_text("utf-8")


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(folder() / "templates")
    made = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, keep_trailing_newline=True
    )
    made.trim_blocks = True
    made.filters.update(
        sh=shlex.quote, docker=lambda text: json.dumps(text, ensure_ascii=False).replace("$", "\\$")
    )
    return made


def render(name: str, /, **values: object) -> str:
    return _environment().get_template(f"{name}.j2").render(values)
