"""Packs modules of `agent` and `base` into one program, for hosts where hpcdeploy is not installed.

The program is text and not a zipapp, so that it can go down a pipe, and leaves no file behind.
Comments and docstrings are left out, so that a new comment changes nothing on any host.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[2]
_IMPORTER = """\
import importlib.machinery, os, sys

class Packed(dict):
    def find_spec(self, name, path, target=None):
        if name in self:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        exec(compile(self[module.__name__], module.__name__, "exec"), vars(module))
"""
_SOURCES = re.compile(r'(?m)^modules = zip\((\[(?:"hpcdeploy[\w.]+"(?:, )?)+\]),\n(\[.*\])\)$')
# Parsing every module would take a tenth of a short command's time.
_IMPORT = re.compile(r"(?m)^from (hpcdeploy\.[\w.]+) import (\([^)]*\)|.*)")
_LONG_STRING = r'"""(?:[^"\\]++|\\.|"(?!""))*+"""'
_OTHER_STRINGS = r"""'''.*?'''|"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
# Strings are matched only so that a `#` in one is passed over. `tokenize` is too slow for this.
_REMARK_OR_STRING = re.compile(
    rf"(?:\A|(?<=:\n))(?P<indent> *+){_LONG_STRING}\n(?P<goes_on>(?=\n*(?P=indent)\S))?"
    rf"|(?P<comment>^ *+#[^\n]*\n|  #[^\n]*)|{_LONG_STRING}|{_OTHER_STRINGS}",
    re.DOTALL | re.MULTILINE,
)


class Unpacked(NamedTuple):
    """The program is `before`, then the modules' sources as a JSON list, then `after`."""

    before: str
    modules: dict[str, str]
    after: str


def _file(module: str) -> Path:
    return _ROOT / f"{module.replace('.', '/')}.py"


@cache
def source(module: str) -> str:
    """Alone, it is a whole program only if it imports nothing of ours."""
    return _REMARK_OR_STRING.sub(_without_remark, _file(module).read_text("utf-8"))


def _without_remark(found: re.Match[str]) -> str:
    if found["comment"] is not None or found["goes_on"] is not None:
        return ""
    if found["indent"] is not None:
        # The docstring is the whole body of its class or function.
        return f"{found['indent']}...\n"
    return found[0]


@cache
def _imports(module: str) -> tuple[str, ...]:
    found = []
    for origin, names in _IMPORT.findall(source(module)):
        if _file(origin).is_file():
            found.append(origin)
        else:
            # From a package. Each name may be followed by `as` and another.
            found += (f"{origin}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names))
    return tuple(name for name in found if _file(name).is_file())


@cache
def pack(*modules: str) -> str:
    """A program that imports all names of these modules. The caller adds the call."""
    sources: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) not in sources:
            sources[module] = source(module)
            waiting += _imports(module)
    names = sorted(sources)
    words = [name.split(".") for name in names]
    packages = {".".join(own[:end]) for own in words for end in range(1, len(own))}
    imports = "".join(f"from {module} import *\n" for module in modules)
    return (
        f"{_IMPORTER}\n"
        f"modules = zip({json.dumps(names)},\n{json.dumps([sources[name] for name in names])})\n"
        f"sys.meta_path.insert(0, Packed(dict.fromkeys({sorted(packages)}, ''), **dict(modules)))\n"
        f"{imports}"
    )


def unpack(text: str) -> Unpacked | None:
    """For a text that holds what `pack` gave."""
    if _IMPORTER not in text or not (found := _SOURCES.search(text)):
        return None
    modules = dict(zip(json.loads(found[1]), json.loads(found[2]), strict=True))
    return Unpacked(text[: found.start(2)], modules, text[found.end(2) :])


def is_packed(content: bytes) -> bool:
    return _IMPORTER.encode() in content
