"""What an environment's file says about CUDA, in its pins, build strings and indexes."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rattler import MatchSpec

from hpcdeploy.envs.readers.requirements import CondaPackage, Pip
from hpcdeploy.spec.text import Place

# Packages whose version is CUDA's, the most telling first.
_CUDA_PACKAGES = (
    "cuda-version",
    "pytorch-cuda",
    "cudatoolkit",
    "cuda-toolkit",
    "cuda",
    "cuda-runtime",
    "cuda-nvcc",
)
# As in py3.8_cuda11.3_0, cuda126_mkl, 1.13.1+cu117, /whl/cu121, cuml-cu11, cupy-cuda12x and
# jax[cuda12].
_CUDA_TAG = re.compile(r"(?<![a-z])cu(?:da)?-?(1[0-9]|9)\.?([0-9])?(?![0-9])")


class Cuda(NamedTuple):
    # As the `cuda` key has it: `12`, `12.4`, or `none` for the CPU.
    version: str
    place: Place
    # Whether only pip's part says so. Wheels bring their own CUDA libraries.
    from_pip: bool


def cuda_signs(conda: Sequence[CondaPackage], pip: Pip) -> Iterator[Cuda]:
    """The most telling first."""

    def tagged(text: str, place: Place, from_pip: bool) -> Iterator[Cuda]:
        for tag in _CUDA_TAG.finditer(re.sub(r"\+pt[0-9]+", "+", text.lower())):
            yield Cuda(".".join(filter(None, tag.groups())), place, from_pip)

    packages = {package.name: package for package in conda}
    for package in filter(None, map(packages.get, _CUDA_PACKAGES)):
        pinned = re.fullmatch(
            r"(?:==)?([0-9]{1,2}(?:\.[0-9]{1,2})?)(\.[0-9*.]*)?",
            MatchSpec(package.spec).version or "",
        )
        if pinned:
            yield Cuda(pinned[1], package.place, False)
    for package in conda:
        yield from tagged(
            f"{package.channel} {MatchSpec(package.spec).build}", package.place, False
        )
    if "cpuonly" in packages:
        yield Cuda("none", packages["cpuonly"].place, False)
    texts = [(r.typed or r.text, r.place) for r in pip.requirements] + [
        (o.value or "", o.place) for o in (*pip.options, *pip.project_indexes)
    ]
    # A full version says more than `cu12`.
    yield from sorted(
        (c for text, place in texts for c in tagged(text, place, True)),
        key=lambda c: "." not in c.version,
    )
    for text, place in texts:
        if re.search(r"\+cpu\b|/whl/cpu\b", text):
            yield Cuda("none", place, True)
