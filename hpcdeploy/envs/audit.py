"""Faults that a solver does not mind: sets of packages that install cleanly, and are wrong for the
hardware.

The solver is steered away from each, and its result is checked all the same, as is every lock that
is read.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rattler import MatchSpec

from hpcdeploy.envs.lockfile import Locked
from hpcdeploy.envs.request import MPIS, Target, package_name

# Each has a CPU build that also satisfies its bare name. By conda's name, with PyPI's.
FRAMEWORKS = {
    "pytorch": "torch",
    "libtorch": "torch",
    "torchvision": "torchvision",
    "torchaudio": "torchaudio",
    "tensorflow": "tensorflow",
    "tensorflow-base": "tensorflow",
    "jaxlib": "jaxlib",
}
# PyPI's packages whose wheels link against PyPI's own build of a framework, by that framework.
BUILT_AGAINST = {
    "torch": (
        *("torchvision", "torchaudio", "torchtext", "torchcodec", "torch-tensorrt", "torch-xla"),
        *("xformers", "flash-attn", "vllm", "sgl-kernel", "fbgemm-gpu"),
        *("torch-scatter", "torch-sparse", "torch-cluster", "pyg-lib", "pytorch3d", "dgl", "mmcv"),
    ),
    "tensorflow": (
        "tensorflow-text",
        "tensorflow-addons",
        "tensorflow-io",
        "tensorflow-decision-forests",
    ),
    "jaxlib": ("jax-cuda12-plugin", "jax-cuda12-pjrt", "jax-cuda13-plugin", "jax-cuda13-pjrt"),
}
# As conda-forge, the pytorch channel and Anaconda's own write it: cuda129_mkl, py311_cu121,
# gpu_py39.
_CUDA_BUILD = "cuda|gpu|_cu[0-9]"
# Every CUDA library of a conda channel needs one of these.
_CUDA_ROOTS = ("cuda-version", "cudatoolkit", "pytorch-cuda")
_CUDA_LIBRARY = re.compile(r"cudatoolkit|pytorch-cuda|cuda-cudart|libcublas|cudnn|libcudnn|nccl")
# The bindings to the driver's own library are no part of CUDA.
_CUDA_WHEEL = re.compile(r"nvidia-(?!ml-py).*")
_OWN_BUILD = "Take the package that needs them from conda: under `packages`, or with a `recipe`."


class Fault(NamedTuple):
    what: str
    remedy: str
    # Constraints that keep pip from it.
    against: tuple[str, ...] = ()


def constraints(target: Target) -> dict[str, Fault]:
    """What to tell the solver, each with what it means if no solution is left."""
    rules = {
        "libfuse3 !=3.18.*": Fault(
            "with libfuse3 3.18, programs in an image hang on statx", "Choose another release."
        )
    }
    if target.cuda_families:
        for name in FRAMEWORKS:
            fault = Fault(
                f"GPUs need a CUDA build of {name}", "For the CPU build, set `cuda: none`."
            )
            rules[f'{name}[build="^.*({_CUDA_BUILD}).*$"]'] = fault
    else:
        fault = Fault(
            "an environment for the CPU has no CUDA",
            'Give it `nodes` with GPUs, or set `cuda: "12.9"`.',
        )
        rules |= {f"{name} <0a0": fault for name in _CUDA_ROOTS}
    for name in set(MPIS) - _sites_own(target):
        remedy = (
            "To use the MPI that is installed on the hosts, "
            f'add "{name} * external_*" to `packages`.'
        )
        rules[f'{name}[build="^(?!external).*$"]'] = Fault(
            f"the empty `external` {name} was not asked for", remedy
        )
    return dict(sorted(rules.items()))


def companions(names: Collection[str], for_cuda: bool) -> list[str]:
    """What has to lie beside these packages, whether or not they ask for it."""
    return ["nccl"] if for_cuda and "pytorch" in names else []


def _sites_own(target: Target) -> set[str]:
    """The MPIs that are asked for as `external`."""
    return {
        package_name(spec) for spec in target.specs if "external" in (MatchSpec(spec).build or "")
    }


def faults(target: Target, packages: Sequence[Locked], wheels: Sequence[Locked]) -> Iterator[Fault]:
    by_name, for_cuda = {entry.name: entry for entry in packages}, bool(target.cuda_families)
    for entry in packages:
        label = f"{entry.name} {entry.version} {entry.build}"
        if for_cuda and entry.name in FRAMEWORKS and not re.search(_CUDA_BUILD, entry.build):
            yield Fault(
                f"{label} is a CPU build, and the environment is for GPUs",
                "Set `cuda: none`, or another pin.",
            )
        if not for_cuda and (entry.name in _CUDA_ROOTS or _CUDA_LIBRARY.fullmatch(entry.name)):
            yield Fault(
                f"{label} is part of CUDA, and the environment is for the CPU",
                "Remove it, or set `cuda`.",
            )
        if entry.name in MPIS and entry.build.startswith("external") != (
            entry.name in _sites_own(target)
        ):
            kind = "empty" if entry.build.startswith("external") else "not the hosts' own"
            yield Fault(
                f"{label} is {kind}, which was not asked for", "Name the build that you mean."
            )
    for name in companions(by_name, for_cuda):
        if name not in by_name:
            yield Fault(f"CUDA PyTorch has no {name} beside it", f"Add {name} to `packages`.")
    if target.has_hosts:
        yield from _wheel_faults(target, by_name, wheels)


def built_against(conda: Collection[str], wheels: Sequence[Locked]) -> dict[str, str]:
    """The wheels that cannot be loaded beside conda's build of their framework, each with it."""
    return {
        entry.name: framework
        for framework, names in BUILT_AGAINST.items()
        if framework in map(FRAMEWORKS.get, conda)
        for entry in wheels
        if entry.name in names and entry.build not in ("source", "any") and not entry.path
    }


def _wheel_faults(
    target: Target, conda: Collection[str], wheels: Sequence[Locked]
) -> Iterator[Fault]:
    for entry in wheels:
        if entry.name in (FRAMEWORKS.get(name) for name in conda):
            yield Fault(f"pip's {entry.name} would replace conda's", "Remove it from `pip`.")
        elif (
            target.cuda_families
            and entry.name in FRAMEWORKS.values()
            and entry.version.endswith("+cpu")
        ):
            what = (
                f"pip's {entry.name} {entry.version} is a CPU build, "
                "and the environment is for GPUs"
            )
            yield Fault(what, "Take it from another index, or set `cuda: none`.")
    if not (nvidia := [entry for entry in wheels if _CUDA_WHEEL.fullmatch(entry.name)]):
        alone = [
            entry.name
            for entry in wheels
            if entry.name in ("jaxlib", "tensorflow", "tensorflow-cpu") or _is_torch_for_arm(entry)
        ]
        if target.cuda_families and alone and not any(map(_CUDA_LIBRARY.fullmatch, conda)):
            what = f"pip's {alone[0]} comes without CUDA, and the environment is for GPUs"
            remedy = (
                "Ask for its CUDA extra, as jax[cuda12] or tensorflow[and-cuda], or use a recipe."
            )
            yield Fault(what, "Use the recipe." if alone[0] == "torch" else remedy)
        return
    listed = ", ".join(entry.name for entry in nvidia[:3]) + (", ..." if len(nvidia) > 3 else "")
    if not target.cuda_families:
        yield Fault(
            f"pip would bring CUDA libraries ({listed}), and the environment is for the CPU",
            _OWN_BUILD,
        )
    elif any(name in FRAMEWORKS for name in conda):
        yield Fault(f"pip would bring CUDA libraries ({listed}) beside conda's", _OWN_BUILD)


def _is_torch_for_arm(entry: Locked) -> bool:
    """PyPI's is a CPU build, unless it brings NVIDIA's wheels."""
    return entry.name == "torch" and entry.build.endswith("aarch64") and "+" not in entry.version
