"""Packs modules that keep to the standard library into one program, for hosts where hpcdeploy is
not installed.
"""

import re
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]


@cache
def bundle(modules: tuple[str, ...]) -> str:
    """Source that makes these modules in memory, after those that they import from, and imports all
    their names.
    """
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = (_ROOT / f"{name.replace('.', '/')}.py").read_text("utf-8")
            for needed in re.findall(r"(?m)^from (hpcdeploy\.\S+) import", source):
                add(needed)
            sources[name] = source

    for name in modules:
        add(name)
    lines = ["import os, sys, types"]
    for name, source in sources.items():
        lines += [
            f"module = sys.modules[{name!r}] = types.ModuleType({name!r})",
            f"exec({source!r}, vars(module))",
            f"from {name} import *",
        ]
    return "\n".join(lines)
