"""The programs that prove that an environment works. They run at install time and in `validate`."""

from hpcdeploy.envs.readers import recipe
from hpcdeploy.envs.request import package_names
from hpcdeploy.spec.cluster import Cluster

_IMPORTS = '''\
"""Imports each requested package that has a module of its own name."""

import importlib
import importlib.util
import platform

found = [name for name in {modules!r} if importlib.util.find_spec(name)]
for name in found:
    importlib.import_module(name)
print("Python", platform.python_version(), "imports", ", ".join(found) or "its standard library")
'''


def programs(cluster: Cluster, name: str) -> list[str]:
    """Python sources. Each takes one argument, `cpu` or `cuda`, and exits 0 after a line about what
    it did.
    """
    modules = [
        module
        for package in package_names(cluster, name)
        if (module := package.replace("-", "_")).isidentifier()
    ]
    base = recipe.of(cluster, name)
    return [_IMPORTS.format(modules=modules), *([base.smoke] if base else [])]
