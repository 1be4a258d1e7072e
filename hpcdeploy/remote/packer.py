"""Packs modules of `agent` and `base` into one program, for hosts where hpcdeploy is not installed.

The program is text and not a zipapp, so that it can go down a pipe, and leaves no file behind.
"""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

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


def _file(module: str) -> Path:
    return _ROOT / f"{module.replace('.', '/')}.py"


@cache
def source(module: str) -> str:
    """Alone, it is a whole program only if it imports nothing of ours."""
    return _file(module).read_text("utf-8")


@cache
def _imports(module: str) -> tuple[str, ...]:
    def names() -> Iterator[str]:
        for node in ast.parse(source(module)).body:
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("hpcdeploy."):
                yield from (f"{node.module}", *(f"{node.module}.{one.name}" for one in node.names))

    return tuple(name for name in names() if _file(name).is_file())


@cache
def pack(*modules: str) -> str:
    """A program that imports all names of these modules. The caller adds the call."""
    sources: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) not in sources:
            sources[module] = source(module)
            waiting += _imports(module)
    words = [module.split(".") for module in sources]
    packages = {".".join(own[:end]): "" for own in words for end in range(1, len(own))}
    rows = "".join(
        f"    {name!r}: {text!a},\n" for name, text in sorted((packages | sources).items())
    )
    imports = "".join(f"from {module} import *\n" for module in modules)
    return f"{_IMPORTER}\nsys.meta_path.insert(0, Packed({{\n{rows}}}))\n{imports}"


def is_packed(content: bytes) -> bool:
    return _IMPORTER.encode() in content
