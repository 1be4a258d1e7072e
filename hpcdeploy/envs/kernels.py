"""Whether the builds of a lock can run on the declared GPUs, under the declared driver."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from hpcdeploy import catalog
from hpcdeploy.catalog import Version
from hpcdeploy.envs import cache, releases
from hpcdeploy.envs.audit import BUILT_AGAINST, FRAMEWORKS, Fault
from hpcdeploy.envs.lockfile import Locked
from hpcdeploy.envs.request import Card, Target

# As in cuda129_mkl, py3.8_cuda11.3_0 and 2.5.1+cu121.
_BUILT_FOR = re.compile(r"cu(?:da)?(1[0-9]|9)\.?([0-9])(?![0-9])")
_CUDNN = ("cudnn", "libcudnn", "nvidia-cudnn-cu12")
# The first cuDNN with no kernels for Volta, and the oldest GPUs that it runs on.
_CUDNN_CUT = (9, 11)
_CUDNN_OLDEST = (7, 5)
# Libraries whose file name ends in CUDA's major version.
_VERSIONED_LIBRARY = re.compile(rb"\0(lib(?:cudart|nvrtc|cublas)\.so\.(1[0-9]))[.0-9]*\0")
_LARGEST_WHEEL_READ = 32 * 2**20
_OTHER_RELEASE = "Choose another release, or narrow the environment's `nodes`."


class Build(NamedTuple):
    entry: Locked
    cuda: Version
    # Empty where only its CUDA tells.
    kernels: tuple[Version, ...] = ()
    ptx: Version | None = None

    def __str__(self) -> str:
        return f"{self.entry.name} {self.entry.version}"

    def has_kernels_for(self, gpu: catalog.Gpu) -> bool:
        return any(own[0] == gpu.capability[0] and own <= gpu.capability for own in self.kernels)


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def cuda_of_wheels(wheels: Sequence[Locked]) -> list[Version]:
    """Of each CUDA runtime that they bring, or else what their names say. The newest is first."""
    found: set[Version] = {
        releases.numbers(entry.version)
        for entry in wheels
        if re.fullmatch(r"nvidia-cuda-runtime(-cu[0-9]+)?", entry.name)
    }
    for entry in () if found else wheels:
        if tag := re.search(r"[-+]cu(?:da)?(1[0-9])([0-9])?x?\b", f"{entry.name} {entry.version}"):
            found.add(tuple(int(part) for part in tag.groups() if part))
    return sorted(found, reverse=True)


def cuda_of(conda: Sequence[Locked], wheels: Sequence[Locked]) -> Version | None:
    """The CUDA that an environment's programs run with."""
    exact = [version for version in cuda_of_wheels(wheels) if len(version) == 2]
    exact += [releases.numbers(entry.version) for entry in conda if entry.name == "cuda-version"]
    return next(iter(exact), None)


def conda_rules(target: Target) -> dict[str, Fault]:
    """What keeps conda's solver from builds without kernels for the GPUs."""
    rules = {}
    for card in target.cards:
        major, minor = oldest = _oldest_cuda(card.gpu)
        for name in FRAMEWORKS if minor else ():
            too_old = f"cu(da)?{major}[.]?[0-{minor - 1}]"
            what = f"{card} needs a build of {name} for CUDA {dotted(oldest)} or later"
            rules[f'{name}[build="^(?!.*{too_old}).*$"]'] = Fault(what, _OTHER_RELEASE)
        for name in _CUDNN[:2] if card.gpu.capability < _CUDNN_OLDEST else ():
            what = f"cuDNN has no kernels for {card} from {dotted(_CUDNN_CUT)} on"
            rules[f"{name} <{dotted(_CUDNN_CUT)}"] = Fault(what, _OTHER_RELEASE)
    return rules


def faults(target: Target, conda: Sequence[Locked], wheels: Sequence[Locked]) -> Iterator[Fault]:
    if not target.cuda_families:
        return
    builds = list(_builds(target, conda, wheels))
    for cuda in cuda_of_wheels(wheels):
        subject = next(
            (f"{build} is built for" for build in builds if build.cuda == cuda),
            "pip would bring wheels for",
        )
        if cuda[0] not in target.cuda_families:
            why, _ = target.obstacle(cuda[0])
            remedy = f"Choose a release for CUDA {max(target.cuda_families)}."
            yield Fault(f"{subject} CUDA {dotted(cuda)}. {why}", remedy, without_family(cuda[0]))
            return
    for card in target.cards:
        for build in builds:
            yield from _lacking_kernels(build, card)
        for entry in (*conda, *wheels) if card.gpu.capability < _CUDNN_OLDEST else ():
            if entry.name in _CUDNN and releases.numbers(entry.version) >= _CUDNN_CUT:
                what = f"{entry.name} {entry.version} has no kernels for {card}"
                yield Fault(what, _OTHER_RELEASE, (f"{entry.name}<{dotted(_CUDNN_CUT)}",))


def beyond_the_pin(target: Target, wheels: Sequence[Locked]) -> Iterator[Fault]:
    """A recipe keeps to the minor version of `cuda`, as conda's builds do."""
    cuda = cuda_of((), wheels)
    if cuda and (pin := target.cuda_pin) and pin[0] == cuda[0] and cuda[: len(pin)] > pin:
        what = f"its wheels bring CUDA {dotted(cuda)}, and `cuda` is {dotted(pin)}"
        against = tuple(f"{name}<{pin[0]}.{pin[1] + 1}" for name in _runtimes(pin[0]))
        yield Fault(what, "Raise `cuda`, or remove it.", against)


def compiled_at_first_use(target: Target, wheels: Sequence[Locked]) -> Iterator[str]:
    for build in _builds(target, (), wheels):
        for card in target.cards:
            if build.ptx and not build.has_kernels_for(card.gpu):
                yield (
                    f"{build} has no kernels for {card}, only PTX. "
                    "The driver compiles that at first use, which can take many minutes."
                )


def older_than_the_gpus(target: Target, wheels: Sequence[Locked]) -> Iterator[Fault]:
    """A GPU runs the kernels of an earlier one of its family, but that CUDA cannot compile for it."""
    cuda = cuda_of((), wheels)
    for card in target.cards:
        if cuda and cuda < card.gpu.first_cuda:
            what = (
                f"The wheels bring CUDA {dotted(cuda)}, which is older than {card}. "
                "Their kernels run there, but those that they compile at run time may not"
            )
            yield Fault(what, f"Choose a release for CUDA {dotted(card.gpu.first_cuda)} or later.")


def unmet_needs(wheels: Sequence[Locked], sizes: dict[str, int]) -> Iterator[Fault]:
    """A framework's add-ons may not say which CUDA they link against, so their binaries are read."""
    families = {cuda[0] for cuda in cuda_of_wheels(wheels)}
    add_ons = [
        entry
        for entry in wheels
        if entry.name in BUILT_AGAINST["torch"]
        and entry.build not in ("source", "any")
        and sizes[entry.name] <= _LARGEST_WHEEL_READ
    ]
    if not families or not add_ons:
        return
    cache.fetch([entry.download for entry in add_ons], lambda *_: None)
    for entry in add_ons:
        needs = _cuda_libraries(entry)
        if needs and families.isdisjoint(needs):
            what = (
                f"{entry.name} {entry.version} needs {needs[max(needs)]}, "
                f"and the other wheels bring CUDA {max(families)}"
            )
            older = (f"{entry.name}<{releases.minor(entry.version)}",)
            remedy = "Choose the release that goes with torch's."
            yield Fault(what, remedy, older if min(needs) > max(families) else ())


def without_family(family: int) -> tuple[str, ...]:
    """Constraints that keep pip from a major version of CUDA."""
    return tuple(f"{name}!={family}.*" for name in _runtimes(family))


def _runtimes(family: int) -> tuple[str, str]:
    # From CUDA 13 on, the runtime's name no longer has the version.
    return f"nvidia-cuda-runtime-cu{family}", "nvidia-cuda-runtime"


def _oldest_cuda(gpu: catalog.Gpu) -> Version:
    """The first that could compile a kernel which this GPU runs."""
    return min(
        other.first_cuda
        for other in catalog.gpus().values()
        if other.capability[0] == gpu.capability[0] and other.capability <= gpu.capability
    )


def _builds(target: Target, conda: Sequence[Locked], wheels: Sequence[Locked]) -> Iterator[Build]:
    for entry in conda:
        if entry.name in FRAMEWORKS and (tag := _BUILT_FOR.search(entry.build)):
            yield Build(entry, (int(tag[1]), int(tag[2])))
    runtime = cuda_of((), wheels)
    for entry in wheels:
        if entry.name not in ("torch", "tensorflow", "jaxlib", "vllm") or entry.is_source:
            continue
        tag = _BUILT_FOR.search(entry.version)
        cuda = (int(tag[1]), int(tag[2])) if tag else runtime
        if not cuda and _bundles_cuda_10(entry):
            cuda = (10, 2)
        if cuda:
            yield _as_catalogued(Build(entry, cuda), target.arch)


def _bundles_cuda_10(entry: Locked) -> bool:
    """PyPI's torch had its CUDA inside until 1.13."""
    is_old = releases.numbers(entry.version) < (1, 13)
    return entry.name == "torch" and is_old and entry.build.endswith("x86_64")


def _as_catalogued(build: Build, arch: str) -> Build:
    for row in catalog.table("kernels").get(build.entry.name, ()):
        if (
            row.get("arch", arch) == arch
            and SpecifierSet(row.get("releases", "")).contains(build.entry.version, True)
            and SpecifierSet(row.get("cuda", "")).contains(dotted(build.cuda))
        ):
            ptx = catalog.version(row["ptx"]) if "ptx" in row else None
            return build._replace(kernels=tuple(map(catalog.version, row["kernels"])), ptx=ptx)
    return build


def _lacking_kernels(build: Build, card: Card) -> Iterator[Fault]:
    oldest = _oldest_cuda(card.gpu)
    runs_ptx = build.ptx and build.ptx <= card.gpu.capability
    if build.cuda < oldest:
        what = f"{build} is built for CUDA {dotted(build.cuda)}, which has no kernels for {card}"
        against = tuple(f"{name}>={dotted(oldest)}" for name in _runtimes(build.cuda[0]))
        yield Fault(what, f"Choose a release for CUDA {dotted(oldest)} or later.", against)
    elif build.kernels and not build.has_kernels_for(card.gpu) and not runs_ptx:
        what = f"{build} has no kernels for {card}"
        older = (f"{build.entry.name}<{releases.minor(build.entry.version)}",)
        yield Fault(what, _OTHER_RELEASE, older if card.gpu.capability < min(build.kernels) else ())


def _cuda_libraries(entry: Locked) -> dict[int, str]:
    """By CUDA's major version, a library that the wheel's binaries name."""
    with zipfile.ZipFile(cache.path_of(entry.download)) as wheel:
        return {
            int(found[2]): found[1].decode()
            for name in wheel.namelist()
            if name.endswith(".so")
            for found in _VERSIONED_LIBRARY.finditer(wheel.read(name))
        }
