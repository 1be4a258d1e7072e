"""The programs that prove that an environment works. They run at install time and in `validate`."""

from collections.abc import Iterable
from pathlib import Path

from hpcdeploy.envs.readers import recipe
from hpcdeploy.envs.request import package_names, request
from hpcdeploy.spec.cluster import Cluster

# Every CUDA library that these link against has to be there.
_STRICT = ["torch", "torchaudio", "torchvision"]
# These have optional parts, and are looked at even if only another package asks for them.
_ADD_ONS = ["torchcodec", "vllm", "xformers"]
_ON_A_RECENT_PYTHON = """\
import sys

if sys.version_info >= (3, 8):
    exec({program!r}, {{}})
"""
_IMPORTS = """\
# Imports each requested package that has a module of its own name.
import importlib
import importlib.util
import platform

found = [name for name in {modules!r} if importlib.util.find_spec(name)]
for name in found:
    importlib.import_module(name)
print("Python", platform.python_version(), "imports", ", ".join(found) or "its standard library")
"""


def importing(packages: Iterable[str]) -> str:
    modules = [module for p in packages if (module := p.replace("-", "_")).isidentifier()]
    return _IMPORTS.format(modules=modules)


def programs(cluster: Cluster, name: str) -> list[str]:
    """Python sources. Each takes one argument, `cpu` or `cuda`, and exits 0 after a line about what
    it did.
    """
    packages = package_names(cluster, name)
    first = importing(packages)
    if targets := [target for target in request(cluster, name).targets if target.cuda_families]:
        gpus = {
            platform: {
                str(card): 10 * card.gpu.capability[0] + card.gpu.capability[1] for card in cards
            }
            for platform, cards in ((target.arch, target.cards) for target in targets)
        }
        others = [*packages, *_ADD_ONS]
        source = Path(__file__).with_name("smoke_cuda.py").read_text("utf-8")
        call = f"check_cuda({gpus!r}.get(os.uname().machine, {{}}), {_STRICT!r}, {others!r})"
        first = _ON_A_RECENT_PYTHON.format(program=f"{source}\n{call}\n") + first
    base = recipe.of(cluster, name)
    return [first, *([base.smoke] if base else [])]
