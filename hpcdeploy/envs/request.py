"""What an environment asks of the solver.

All of it comes from the cluster file, none from the machine at hand.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rattler import BuildString, Channel, GenericVirtualPackage, MatchSpec, PackageName, Version
from rattler.exceptions import InvalidMatchSpecError

from hpcdeploy import catalog
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.envs.readers import environment_file, recipe
from hpcdeploy.envs.readers.double_pins import pypi_name
from hpcdeploy.envs.readers.environment_file import EnvironmentFile
from hpcdeploy.envs.readers.recipe import Recipe
from hpcdeploy.envs.readers.requirements import Pip, unsafe
from hpcdeploy.spec import cuda
from hpcdeploy.spec.cluster import Cluster, Group, groups_of
from hpcdeploy.spec.document import Document, KeyPath
from hpcdeploy.spec.text import Place

PLATFORMS = environment_file.PLATFORMS
MPIS = ("openmpi", "mpich")
# The lock of the programs that build and run images. No environment can have this name.
TOOLS = "tools/apptainer"
PY_SPY = "tools/py-spy"
# For hosts whose system is not declared: the oldest that conda-forge's CUDA packages are built for.
_OLDEST_GLIBC = "2.28"
# The oldest that PyTorch's wheels are built for.
OLDEST_MACOS = "14.0"
# conda-forge's PMIx has no munge plugin, and warns in every job that Slurm's offers one.
_DEFAULTS_BY_PACKAGE = {"libpmix": {"PMIX_MCA_psec": "native"}}


class Origin(NamedTuple):
    """Where something was asked for."""

    place: Place
    key: str | None = None

    def __str__(self) -> str:
        return self.key or str(self.place)

    def problem(self, code: str, message: str, remedy: str) -> Problem:
        return self.place.problem(code, message, remedy)._replace(path=self.key)

    def warning(self, code: str, message: str, remedy: str) -> Problem:
        return self.problem(code, message, remedy)._replace(severity="warning")


class Card(NamedTuple):
    """A model of GPU, with a node group that has it."""

    group: str
    gpu: catalog.Gpu

    def __str__(self) -> str:
        return f"the {self.gpu.name} of nodes.{self.group}"


class Wheels(NamedTuple):
    """The makers' wheels of a recipe's framework."""

    # The names of the recipe's conda packages that they stand in for, the framework first.
    replace: tuple[str, ...]
    cpu: tuple[str, ...]
    cuda: tuple[str, ...]
    origin: Origin

    @property
    def framework(self) -> str:
        """As PyPI names it."""
        return pypi_name(self.replace[0])


def _at(document: Document, *path: str | int) -> Origin:
    return Origin(document.place(path), ".".join(map(str, path)))


@dataclass(frozen=True)
class Target:
    platform: str
    # Counts only on Linux.
    glibc: str
    # Major versions to try, newest first. None of them for the CPU.
    cuda_families: tuple[int, ...]
    specs: tuple[str, ...]
    # False for a platform that only `platforms` names. hpcdeploy installs nothing there.
    has_hosts: bool = True
    # Whether `platforms` names it. What the channels lack for it is then taken from PyPI.
    is_further: bool = False
    # One for each compute capability.
    cards: tuple[Card, ...] = ()
    cuda_pin: catalog.Version | None = None
    # By major version of CUDA, why the driver or a GPU rules it out, and a remedy.
    obstacles: Mapping[int, tuple[str, str]] = field(default_factory=dict)

    def obstacle(self, family: int) -> tuple[str, str]:
        """For one that is not among `cuda_families`. The reason has no full stop."""
        allowed = " or ".join(map(str, self.cuda_families))
        otherwise = f"The environment is for CUDA {allowed}", "Change `cuda`, or remove it."
        why, remedy = self.obstacles.get(family, otherwise)
        return why.removesuffix("."), remedy

    @property
    def architectures(self) -> tuple[str, ...]:
        """The compute capabilities of its GPUs, as 9.0."""
        capabilities = sorted(card.gpu.capability for card in self.cards)
        return tuple(f"{major}.{minor}" for major, minor in capabilities)

    @property
    def system(self) -> str:
        """linux, osx or win."""
        return self.platform.partition("-")[0]

    @property
    def arch(self) -> str:
        return "x86_64" if self.platform.endswith("-64") else "aarch64"

    def allows_source(self, name: str, url: str) -> bool:
        """False if a `channel::package` asks for it from elsewhere."""
        named = (MatchSpec(spec) for spec in self.specs if "::" in spec or "channel" in spec)
        return all(
            url.startswith(m.channel.base_url)
            for m in named
            if m.channel and m.name.normalized == name
        )

    def virtual_packages(self, cuda_family: int | None) -> list[GenericVirtualPackage]:
        rows = {
            "linux": [("__unix", "0", "0"), ("__linux", "5.10", "0"), ("__glibc", self.glibc, "0")],
            "osx": [("__unix", "0", "0"), ("__osx", OLDEST_MACOS, "0")],
            "win": [("__win", "10", "0")],
        }[self.system]
        rows.append(("__archspec", "1", "arm64" if self.platform == "osx-arm64" else self.arch))
        if cuda_family:
            # A driver that runs one toolkit of a major version runs them all.
            rows.append(("__cuda", f"{cuda_family}.99", "0"))
        return [
            GenericVirtualPackage(PackageName(n), Version(v), BuildString(b)) for n, v, b in rows
        ]


@dataclass(frozen=True)
class Request:
    name: str
    origin: Origin
    channels: tuple[str, ...]
    targets: tuple[Target, ...]
    # By spec.
    origins: Mapping[str, Origin]
    pip: Pip = field(default_factory=Pip)
    # What is no source code, though it may lie in a project's folder: the cluster file and the prefix.
    ignored: tuple[Path, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    wheels: Wheels | None = None
    # In a form that takes those wheels, conda's name for the framework.
    replaced_framework: str = ""

    def is_from_recipe(self, spec: str) -> bool:
        return spec in self.origins and (self.origins[spec].key or "").endswith(".recipe")

    def label(self, spec: str) -> str:
        return f"{spec!r} ({self.origins.get(spec, 'needed by other packages')})"


def request(cluster: Cluster, name: str) -> Request:
    if name == TOOLS:
        return _tools(cluster)
    if name == PY_SPY:
        return _py_spy(cluster)
    env, document, here = cluster.spec.environments[name], cluster.document, ("environments", name)
    base, file = recipe.of(cluster, name), environment_file.of(cluster, name)
    groups = groups_of(cluster.environment_hosts(name))
    families, specs = _cuda(cluster, name, groups, file)
    wheels = None

    own = {package.spec: Origin(package.place) for package in file.conda} if file else {}
    own |= _checked(
        (spec, _at(document, *here, "packages", index)) for index, spec in enumerate(env.packages)
    )
    pip = file.pip if file else Pip()
    if pip.python_version and "python" not in map(package_name, env.packages):
        own[pip.python_version.spec] = Origin(pip.python_version.place)
    cpu_specs: dict[str, Origin] = {}
    if base:
        origin = _at(document, *here, "recipe")
        if base.spec.needs_cuda and not families:
            message = (
                f"The recipe {env.recipe} has no CPU form, and this environment is for the CPU."
            )
            raise BadInput(
                origin.problem("cuda", message, 'Give it `nodes` with GPUs, or set `cuda: "12.9"`.')
            )
        specs |= dict.fromkeys(_recipe_specs(base, bool(families), own), origin)
        cpu_specs = dict.fromkeys(_recipe_specs(base, False, own), origin)
        if given := base.spec.wheels:
            wheels = Wheels(given.replace, given.cpu, given.cuda, origin)

    _add_pip(pip, document, here, env.pip)
    if base and recipe.is_folder(env.recipe or ""):
        _add_pip(pip, base.document, (), base.spec.pip)
    elif base:
        # Warnings then point at the user's file, and not into hpcdeploy.
        for line in base.spec.pip:
            pip.add(line, document.place((*here, "recipe")))
    if pip.is_asked:
        place = pip.requirements[0].place if pip.requirements else document.place(here)
        # pip is what installs the wheels, for hpcdeploy, conda-lock and micromamba alike.
        for spec in ("python", "pip"):
            own.setdefault(spec, specs.get(spec, Origin(place)))
    specs |= own
    cpu_specs |= own

    channels = [
        _channel(cluster, channel)
        for channel in (file.channels if file else cluster.spec.software.channels)
    ]
    obstacles = {
        family: reason
        for family in catalog.cuda_families()
        if (reason := cuda.obstacle(cluster, groups, str(family)))
    }
    targets = [
        Target(
            PLATFORMS[arch],
            glibc,
            families,
            _specs_on(PLATFORMS[arch], specs, file),
            is_further=PLATFORMS[arch] in env.platforms,
            cards=_cards(group for group in groups if families and group.arch == arch),
            cuda_pin=catalog.version(env.cuda) if env.cuda and families else None,
            obstacles=obstacles,
        )
        for arch, glibc in _systems(cluster, name).items()
    ]
    of_hosts = [target.platform for target in targets]
    targets += [
        Target(
            p, _OLDEST_GLIBC, (), _specs_on(p, cpu_specs, file), has_hosts=False, is_further=True
        )
        for p in sorted(set(env.platforms) - set(of_hosts))
    ]
    return Request(
        name,
        _at(document, *here),
        _with_named(channels, specs),
        tuple(targets),
        specs | cpu_specs if env.platforms else specs,
        pip,
        ignored(cluster),
        (file.variables if file else {}) | env.variables,
        wheels,
    )


def _cards(groups: Iterable[Group]) -> tuple[Card, ...]:
    found: dict[catalog.Version, Card] = {}
    for group, gpu in cuda.known_gpus(groups):
        found.setdefault(gpu.capability, Card(group, gpu))
    return tuple(found.values())


def ignored(cluster: Cluster) -> tuple[Path, ...]:
    return Path(os.path.abspath(cluster.document.path)), Path(cluster.prefix)


def _specs_on(
    platform: str, specs: Mapping[str, Origin], file: EnvironmentFile | None
) -> tuple[str, ...]:
    """Without the lines of the file whose selectors leave this platform out."""
    packages = file.conda if file else []
    here = {package.spec for package in packages if platform in package.platforms}
    elsewhere = {(package.spec, package.place) for package in packages if package.spec not in here}
    return tuple(spec for spec, origin in specs.items() if (spec, origin.place) not in elsewhere)


def _cuda(
    cluster: Cluster, name: str, groups: list[Group], file: EnvironmentFile | None
) -> tuple[tuple[int, ...], dict[str, Origin]]:
    """The major versions to try, and what narrows them."""
    pin, origin = (
        cluster.spec.environments[name].cuda,
        _at(cluster.document, "environments", name, "cuda"),
    )
    if not pin and file and file.cuda:
        # Wheels bring their own libraries, so the minor version of theirs says nothing about
        # conda's.
        pin = file.cuda.version.partition(".")[0] if file.cuda.from_pip else file.cuda.version
        origin = Origin(file.cuda.place)
    if pin == "none" or not (pin or any(group.spec.gpus for group in groups)):
        return (), {}
    specs = {f"cuda-version {pin}.*": origin} if pin else {}
    if newest := max(cuda.known_gpus(groups), key=lambda found: found[1].first_cuda, default=None):
        group, gpu = newest
        specs[f"cuda-version >={'.'.join(map(str, gpu.first_cuda))}"] = _at(
            cluster.document, "nodes", group, "gpus"
        )
    return (
        catalog.version(pin)[:1] if pin else tuple(cuda.usable_families(cluster, groups))
    ), specs


def _recipe_specs(base: Recipe, for_cuda: bool, own: Iterable[str]) -> list[str]:
    listed = [(key, getattr(base.spec, key)) for key in ("cuda" if for_cuda else "cpu", "packages")]
    specs = _checked(
        (spec, _at(base.document, key, i)) for key, specs in listed for i, spec in enumerate(specs)
    )
    names_an_mpi = any(package_name(spec) in MPIS for spec in own)
    return [*specs, *([base.spec.mpi] if base.spec.mpi and not names_an_mpi else [])]


def _add_pip(pip: Pip, document: Document, path: KeyPath, lines: Iterable[str]) -> None:
    for index, line in enumerate(lines):
        pip.add(line, document.place((*path, "pip", index)))
    if errors := [problem for problem in pip.problems if problem.severity == "error"]:
        raise BadInput(*errors)


def _systems(cluster: Cluster, name: str) -> dict[str, str]:
    """For each architecture, the oldest glibc that the environment will meet."""
    own = catalog.systems().get(cluster.spec.os or "")
    systems = [
        (group.arch, group.declared_system) for group in groups_of(cluster.environment_hosts(name))
    ]
    images = cluster.spec.images.build.values() if cluster.spec.images else ()
    if not systems:
        systems = [(cluster.spec.arch, own)]
    elif own and any(image.environment == name and not image.base for image in images):
        systems += [(arch, own) for arch, _ in systems]
    glibcs = [(arch, system.glibc if system else _OLDEST_GLIBC) for arch, system in systems]
    return {
        arch: min((g for a, g in glibcs if a == arch), key=catalog.version)
        for arch, _ in sorted(glibcs)
    }


def _tools(cluster: Cluster) -> Request:
    arches = sorted({group.arch for group in cluster.groups.values()} or {cluster.spec.arch})
    channels = tuple(_channel(cluster, channel) for channel in cluster.spec.software.channels)
    return tools_request(_at(cluster.document, "images"), channels, arches)


def _py_spy(cluster: Cluster) -> Request:
    tools = _tools(cluster)
    specs = ("py-spy >=0.4.2",)
    origin = _at(cluster.document, "environments")
    targets = tuple(Target(one.platform, _OLDEST_GLIBC, (), specs) for one in tools.targets)
    return Request(PY_SPY, origin, tools.channels, targets, dict.fromkeys(specs, origin))


def tools_request(origin: Origin, channels: tuple[str, ...], arches: Iterable[str]) -> Request:
    specs = ("apptainer >=1.4", "squashfs-tools >=4.6")
    # They also run on the machine that builds, whose system is not known.
    targets = tuple(Target(PLATFORMS[arch], _OLDEST_GLIBC, (), specs) for arch in arches)
    return Request(TOOLS, origin, channels, targets, dict.fromkeys(specs, origin))


def _channel(cluster: Cluster, channel: str) -> str:
    is_path = channel.startswith(("/", "./", "../", "~"))
    return Path(cluster.local_path(channel)).resolve().as_uri() if is_path else channel


def _with_named(channels: list[str], specs: Iterable[str]) -> tuple[str, ...]:
    """The channels, and after them those that only a `channel::package` names."""
    by_url = {Channel(channel).base_url: channel for channel in channels}
    for spec in specs:
        if named := MatchSpec(spec).channel:
            is_short = named.name and Channel(named.name).base_url == named.base_url
            by_url.setdefault(named.base_url, str(named.name) if is_short else named.base_url)
    return tuple(by_url.values())


def _checked(specs: Iterable[tuple[str, Origin]]) -> dict[str, Origin]:
    specs = list(specs)
    if problems := [problem for spec, origin in specs for problem in _faults(spec, origin)]:
        raise BadInput(*problems)
    return dict(specs)


def _faults(spec: str, origin: Origin) -> Iterator[Problem]:
    if problem := unsafe(spec, origin.place):
        yield problem._replace(path=origin.key)
        return
    try:
        parsed = MatchSpec(spec)
    except InvalidMatchSpecError as error:
        message = f"{spec!r} is not a conda package: {error}."
        yield origin.problem("invalid", message, "Write it as `numpy` or `numpy>=2`.")
        return
    if "/" in spec.rpartition("::")[2] or spec.startswith((".", "~")):
        remedy = "List its channel under `software.channels`, and give its name here."
        yield origin.problem("invalid", f"{spec!r} is a path or a URL.", remedy)
    elif re.search(r"[\s<>]", parsed.build or "") or re.match(
        "=*[A-Za-z]{2}", parsed.version or ""
    ):
        yield origin.problem(
            "invalid",
            f"{spec!r} is not one conda package.",
            "Write them as a list: [numpy, scipy].",
        )


@functools.cache
def package_name(spec: str) -> str:
    return str(MatchSpec(spec).name.normalized)


def package_names(cluster: Cluster, name: str) -> list[str]:
    """The packages that the environment asks for by name. PyTorch has both of its names."""
    wanted = request(cluster, name)
    from_pip = (requirement.name for requirement in wanted.pip.requirements if requirement.name)
    names = {*map(package_name, wanted.origins), *from_pip}
    if wanted.pip.own and wanted.pip.own.name:
        names.add(wanted.pip.own.name)
    return sorted(names | {"pytorch", "torch"} if names & {"pytorch", "torch"} else names)


def description(cluster: Cluster, name: str) -> str:
    base = recipe.of(cluster, name)
    return base.spec.description if base else f"The {name} environment"


def default_variables(packages: Iterable[str]) -> dict[str, str]:
    """What these packages need set on a cluster, unless the site says otherwise."""
    return {
        key: value for name in packages for key, value in _DEFAULTS_BY_PACKAGE.get(name, {}).items()
    }


def own_variables(cluster: Cluster, name: str) -> dict[str, str]:
    file = environment_file.of(cluster, name)
    return (file.variables if file else {}) | cluster.spec.environments[name].variables
